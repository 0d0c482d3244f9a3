//! Parses the arguments of a FUSE request, and checks every length.

use std::ffi::{OsStr, OsString};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::io::Errno;
use zerocopy::{FromBytes, IntoBytes};

use crate::common::disk::fail;

const MAX_NAME_BYTES: usize = 255;
/// The limit on the strings in one request. It fits a name and a symlink's target.
const MAX_TEXT_BYTES: u64 = 8192;

/// One component of a path: not empty, `.` or `..`, and without `/` or NUL.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct FileName(OsString);

impl FileName {
    pub(super) fn new(name: &OsStr) -> io::Result<Self> {
        match name.as_bytes() {
            b"" | b"." | b".." => fail(Errno::INVAL),
            bytes if bytes.contains(&b'/') || bytes.contains(&0) => fail(Errno::INVAL),
            bytes if bytes.len() > MAX_NAME_BYTES => fail(Errno::NAMETOOLONG),
            _ => Ok(Self(name.into())),
        }
    }
}

impl AsRef<Path> for FileName {
    fn as_ref(&self) -> &Path {
        self.0.as_ref()
    }
}

/// The unread part of a request, after its header.
pub(super) struct Args<'a, R>(io::Take<&'a mut R>);

impl<'a, R: Read> Args<'a, R> {
    pub(super) fn new(request: &'a mut R, length: u64) -> Self {
        Self(request.take(length))
    }

    /// Reads a fixed-size value. Fails with `EINVAL` if the request is too short.
    pub(super) fn get<T: FromBytes + IntoBytes>(&mut self) -> io::Result<T> {
        let mut value = T::new_zeroed();
        let read = self.0.read_exact(value.as_mut_bytes());
        read.map_err(|_| Errno::INVAL)?;
        Ok(value)
    }

    /// Reads the `N` NUL-terminated strings that end a request. Fails if their number differs, or
    /// if they exceed [`MAX_TEXT_BYTES`].
    pub(super) fn strings<const N: usize>(&mut self) -> io::Result<[OsString; N]> {
        if self.0.limit() > MAX_TEXT_BYTES {
            return fail(Errno::NAMETOOLONG);
        }
        let mut text = Vec::new();
        self.0.read_to_end(&mut text)?;
        let text = text.strip_suffix(&[0]).ok_or(Errno::INVAL)?;
        let strings = text.split(|&byte| byte == 0).map(OsStr::from_bytes);
        let strings: Vec<_> = strings.map(OsString::from).collect();
        Ok(strings.try_into().map_err(|_| Errno::INVAL)?)
    }

    /// Reads the NUL-terminated name and the `length` bytes of value that end a `SETXATTR`.
    pub(super) fn name_and_value(&mut self, length: u32) -> io::Result<(OsString, Vec<u8>)> {
        if self.0.limit() > MAX_TEXT_BYTES {
            return fail(Errno::NOSPC);
        }
        let mut text = Vec::new();
        self.0.read_to_end(&mut text)?;
        let mut parts = text.splitn(2, |&byte| byte == 0);
        let name = parts.next().unwrap_or_default();
        let value = parts.next().filter(|value| value.len() == length as usize);
        Ok((
            OsStr::from_bytes(name).into(),
            value.ok_or(Errno::INVAL)?.into(),
        ))
    }

    /// Reads the file name that ends a request. Fails unless it is a valid [`FileName`].
    pub(super) fn name(&mut self) -> io::Result<FileName> {
        let [name] = self.strings()?;
        FileName::new(&name)
    }

    /// Returns the request, positioned at its file data. Fails if fewer than `length` bytes are
    /// left.
    pub(super) fn data(&mut self, length: u32) -> io::Result<&mut R> {
        if self.0.limit() < length.into() {
            return fail(Errno::INVAL);
        }
        Ok(self.0.get_mut())
    }
}
