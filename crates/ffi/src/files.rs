//! Sequential file streams.

use std::ffi::c_int;
use std::io::{self, BufRead, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::fs::FileTypeExt;

use libc::EINVAL;
use tollfree::fs::{File, Reader, Writer};
use tollfree_runtime::record_locks;

use crate::arguments::{self, Out, free, given};
use crate::failure::{Result, refuse};
use crate::outcome::{answer, handle, status};

export!(tollfree_reader_new, tollfree_reader_next, tollfree_reader_free);
export!(tollfree_writer_new, tollfree_writer_write, tollfree_writer_flush, tollfree_writer_finish);

unsafe fn duplicate(fd: c_int) -> Result<File> {
    if libc::fcntl(fd, libc::F_GETFD) < 0 {
        return Err(io::Error::last_os_error().into());
    }
    let file = File::from(record_locks::duplicate(BorrowedFd::borrow_raw(fd))?);
    // A socket's bytes may be in a ring, where a file call does not look.
    if file.metadata()?.file_type().is_socket() { refuse(EINVAL, format!("fd {fd} is a socket")) } else { Ok(file) }
}

unsafe extern "C" fn tollfree_reader_new(fd: c_int) -> *mut Reader {
    handle(|| Ok(Reader::new(duplicate(fd)?)?))
}

unsafe extern "C" fn tollfree_reader_next(reader: Option<&mut Reader>, bytes: Out<*const u8>) -> isize {
    answer(|| {
        let (reader, bytes) = (given(reader, "reader")?, given(bytes, "bytes")?);
        let part = reader.fill_buf()?;
        let length = part.len();
        bytes.write(part.as_ptr());
        reader.consume(length);
        Ok(length.cast_signed())
    })
}

extern "C" fn tollfree_reader_free(reader: Option<Box<Reader>>) -> c_int {
    free(reader, "reader")
}

unsafe extern "C" fn tollfree_writer_new(fd: c_int) -> *mut Writer {
    handle(|| Ok(Writer::new(duplicate(fd)?)?))
}

unsafe extern "C" fn tollfree_writer_write(writer: Option<&mut Writer>, bytes: *const u8, length: usize) -> isize {
    answer(|| {
        let (writer, bytes, mut taken) = (given(writer, "writer")?, arguments::bytes(bytes, length)?, 0);
        while taken < length {
            match writer.write(&bytes[taken..]) {
                Ok(count) => taken += count,
                Err(error) if taken == 0 => return Err(error.into()),
                // The next call gets the same error.
                Err(_) => break,
            }
        }
        Ok(taken.cast_signed())
    })
}

extern "C" fn tollfree_writer_flush(writer: Option<&mut Writer>) -> c_int {
    status(|| Ok(given(writer, "writer")?.flush()?))
}

extern "C" fn tollfree_writer_finish(writer: Option<Box<Writer>>) -> c_int {
    status(|| Ok(given(writer, "writer")?.finish()?))
}
