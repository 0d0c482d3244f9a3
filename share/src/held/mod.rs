//! The changes that a sandbox holds back.

mod folder;

pub(crate) use self::folder::Folder;
