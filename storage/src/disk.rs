//! The calls that change the data directory, in one place, so that a test can watch each and make it fail.

use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use parking_lot::RwLock;

use crate::data_dir::sync_path;

#[derive(Debug, Clone, Copy)]
pub enum DiskCall<'a> {
    CreateFolder(&'a Path),
    Write(&'a Path),
    /// Of a file's bytes, or of the names in a folder.
    Sync(&'a Path),
    Read(&'a Path),
    Remove(&'a Path),
    /// A metadata transaction is about to be written.
    Commit,
    /// It is durable. A failure here is a reply that was lost.
    Committed,
}

type Watcher = Box<dyn Fn(DiskCall) -> io::Result<()> + Send + Sync>;

#[derive(Default)]
pub struct Disk {
    watcher: RwLock<Option<Watcher>>,
}

impl Disk {
    /// `watcher` is asked before each call, and its error becomes the call's.
    pub fn watch(&self, watcher: impl Fn(DiskCall) -> io::Result<()> + Send + Sync + 'static) {
        *self.watcher.write() = Some(Box::new(watcher));
    }

    pub(crate) fn announce(&self, call: DiskCall) -> io::Result<()> {
        self.watcher.read().as_ref().map_or(Ok(()), |watcher| watcher(call))
    }

    pub(crate) fn create_folder(&self, path: &Path) -> io::Result<()> {
        self.announce(DiskCall::CreateFolder(path)).and_then(|()| fs::create_dir_all(path))
    }

    pub(crate) fn write(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        self.announce(DiskCall::Write(path)).and_then(|()| File::create_new(path)?.write_all(bytes))
    }

    pub(crate) fn sync(&self, path: &Path) -> io::Result<()> {
        self.announce(DiskCall::Sync(path)).and_then(|()| sync_path(path))
    }

    pub(crate) fn read(&self, path: &Path, range: Range<u64>) -> io::Result<Vec<u8>> {
        self.announce(DiskCall::Read(path))?;
        let mut bytes = vec![0; (range.end - range.start) as usize];
        File::open(path)?.read_exact_at(&mut bytes, range.start)?;
        Ok(bytes)
    }

    pub(crate) fn remove(&self, path: &Path) -> io::Result<()> {
        self.announce(DiskCall::Remove(path)).and_then(|()| fs::remove_file(path))
    }
}
