//! A C or C++ program, built against `tollfree.h` and the library that the command carries.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use super::{Scratch, plain, run};

/// The folder that holds `include` and `examples`.
pub const FFI: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../ffi");
/// The warnings that every program must be free of.
pub const STRICT: [&str; 5] = ["-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Werror"];

/// Start it with `plain(&program)` or `launched(&program)`. It is removed on drop.
pub struct CProgram {
    path: PathBuf,
    folder: Scratch,
}

impl CProgram {
    /// Compiles a file as C11 with `cc`, or as C++17 with `c++` if it ends in `.cc`. A relative path counts from
    /// `tests`. `options`, such as `-lhiredis`, come after the source.
    #[track_caller]
    pub fn build(source: impl AsRef<Path>, options: &[&str]) -> Self {
        let (source, folder) = (Path::new(env!("CARGO_MANIFEST_DIR")).join("tests").join(source), Scratch::new());
        folder.write("libtollfree.so", fs::read(env!("EMBEDDED_LIBRARY")).unwrap());
        symlink("libtollfree.so", folder.path("libtollfree.so.1")).unwrap();
        let is_cpp = source.extension().is_some_and(|ending| ending == "cc");
        let (compiler, standard) = if is_cpp { ("c++", "-std=c++17") } else { ("cc", "-std=c11") };
        let path = folder.root().join(source.file_stem().unwrap());
        run(plain(compiler)
            .args([standard, "-D_GNU_SOURCE", "-O1", "-pthread", "-I", &format!("{FFI}/include")])
            .args(STRICT)
            .args([&source, Path::new("-o"), &path, Path::new("-L"), folder.root()])
            .args(["-Wl,-rpath,$ORIGIN", "-ltollfree"])
            .args(options));
        Self { path, folder }
    }

    /// The copy of the library that it loads unless another is preloaded.
    pub fn library(&self) -> PathBuf {
        self.folder.path("libtollfree.so")
    }
}

impl AsRef<Path> for CProgram {
    fn as_ref(&self) -> &Path {
        &self.path
    }
}
