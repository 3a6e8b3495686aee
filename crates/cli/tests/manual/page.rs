//! A Markdown file, reduced to what the tests check.

use std::fs;
use std::path::{Path, PathBuf};

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

pub const CHECKOUT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

#[derive(Default)]
pub struct Page {
    /// From the top of the checkout.
    pub path: PathBuf,
    /// The targets of its links and images.
    pub links: Vec<String>,
    pub anchors: Vec<String>,
    pub samples: Vec<Sample>,
}

pub struct Sample {
    /// Empty if it is indented, or its fence names none.
    pub language: String,
    pub code: String,
    /// Whether it follows a comment that says why it is not run.
    pub is_excused: bool,
}

impl Page {
    /// The two READMEs, and everything under `docs`.
    pub fn all() -> Vec<Self> {
        let paths = ["README.md".into(), "conformance/README.md".into()].into_iter().chain(files(Path::new("docs")));
        let read = |path: PathBuf| Self::parse(&fs::read_to_string(Path::new(CHECKOUT).join(&path)).unwrap(), path);
        paths.filter(|path| path.extension().is_some_and(|ending| ending == "md")).map(read).collect()
    }

    pub fn parse(markdown: &str, path: PathBuf) -> Self {
        let (mut page, mut text, mut is_excused) = (Self { path, ..Self::default() }, String::new(), false);
        for event in Parser::new_ext(markdown, Options::ENABLE_TABLES) {
            match event {
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push(dest_url.to_string());
                }
                Event::Html(html) => is_excused = html.starts_with("<!-- not run: "),
                Event::Start(Tag::CodeBlock(kind)) => {
                    let language = if let CodeBlockKind::Fenced(info) = kind { info.to_string() } else { "".into() };
                    page.samples.push(Sample { language, code: String::new(), is_excused });
                    (text, is_excused) = (String::new(), false);
                }
                Event::Start(Tag::Heading { .. } | Tag::Paragraph) => (text, is_excused) = (String::new(), false),
                Event::Text(words) | Event::Code(words) => text += &words,
                Event::End(TagEnd::Heading(_)) => page.anchors.push(anchor(&text)),
                Event::End(TagEnd::CodeBlock) => page.samples.last_mut().unwrap().code.clone_from(&text),
                _ => {}
            }
        }
        page
    }

    /// The code of its samples in this language that are meant to run.
    pub fn code(&self, language: &str) -> Vec<&str> {
        let samples = self.samples.iter().filter(|sample| sample.language == language && !sample.is_excused);
        samples.map(|sample| sample.code.as_str()).collect()
    }
}

/// Every file under a folder of the checkout.
pub fn files(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(Path::new(CHECKOUT).join(folder)).unwrap().map(Result::unwrap);
    let expand = |entry: fs::DirEntry| {
        let path = folder.join(entry.file_name());
        if entry.path().is_dir() { files(&path) } else { vec![path] }
    };
    entries.flat_map(expand).collect()
}

/// The name that GitHub gives a heading.
fn anchor(heading: &str) -> String {
    heading.to_lowercase().replace(|it: char| !it.is_alphanumeric() && !" -_".contains(it), "").replace(' ', "-")
}

#[test]
fn an_excuse_covers_only_the_sample_that_follows_it() {
    let excuse = "<!-- not run: why -->\n";
    let page = Page::parse(&format!("{excuse}```sh\na\n```\n```sh\nb\n```\n{excuse}\nText.\n```sh\nc\n```"), "".into());
    assert_eq!(page.code("sh"), ["b\n", "c\n"]);
}
