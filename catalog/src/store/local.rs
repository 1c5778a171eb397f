//! Local files. The operating system caches them, so they bypass the byte cache.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Write};
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use async_trait::async_trait;
use bytes::Bytes;
use hydrofoil_cache::{FileKey, FileTag};
use hydrofoil_conf::{Error, Result};

use super::{Location, changed, vanished};
use crate::{FileAccess, blocking};

/// Reads keys whose store is `file://` and whose path is absolute, less its leading slash.
#[derive(Debug, Clone, Copy)]
pub struct LocalFiles;

#[async_trait]
impl FileAccess for LocalFiles {
    async fn read(&self, file: &FileKey, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        // Mostly a native segment that was just written, which takes less time to read than to hand to another thread.
        const SMALL_FILE_BYTES: u64 = 64 << 10;
        if matches!(file.tag, FileTag::Unique(_)) && file.size <= SMALL_FILE_BYTES {
            return read(file, ranges);
        }
        let (file, ranges) = (file.clone(), ranges.to_vec());
        blocking(move || read(&file, &ranges)).await
    }
}

fn read(key: &FileKey, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
    let path = Location::of(key).local_path();
    let fail = |error: io::Error| if is_absent(&error) { vanished(key) } else { failure(&path, &error) };
    let file = File::open(&path).map_err(fail)?;
    let size = file.metadata().map_err(fail)?.len();
    if size < key.size || (size > key.size && !matches!(key.tag, FileTag::Prefix(_))) {
        return Err(changed(key));
    }
    let read_range = |range: &Range<u64>| {
        if range.start > range.end || range.end > size {
            return Err(io::Error::other(format!("bytes {range:?} lie outside its {size} bytes")));
        }
        let mut buffer = vec![0; (range.end - range.start) as usize];
        file.read_exact_at(&mut buffer, range.start)?;
        Ok(Bytes::from(buffer))
    };
    let buffers: io::Result<Vec<Bytes>> = ranges.iter().map(read_range).collect();
    // Compared afterwards, to catch a write during the read too.
    if let FileTag::ETag(tag) = &key.tag
        && Stamp::of(&file.metadata().map_err(fail)?).etag() != **tag
    {
        return Err(changed(key));
    }
    buffers.map_err(fail)
}

/// What `stat` says of a file or folder. It holds the change time, which no writer can set back.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Stamp {
    inode: u64,
    changed: SystemTime,
    pub modified: SystemTime,
    pub size: u64,
    pub is_folder: bool,
}

impl Stamp {
    /// `None` if nothing is there.
    pub fn read(path: &Path) -> Result<Option<Self>> {
        Ok(if_present(path, fs::metadata(path))?.map(|metadata| Self::of(&metadata)))
    }

    fn of(metadata: &Metadata) -> Self {
        let time =
            |seconds: i64, nanoseconds: i64| UNIX_EPOCH + Duration::new(seconds.max(0) as u64, nanoseconds as u32);
        Self {
            inode: metadata.ino(),
            changed: time(metadata.ctime(), metadata.ctime_nsec()),
            modified: time(metadata.mtime(), metadata.mtime_nsec()),
            size: metadata.len(),
            is_folder: metadata.is_dir(),
        }
    }

    /// Views store digests of these, so the recipe must not change.
    pub fn etag(&self) -> String {
        let [changed, modified] = [self.changed, self.modified].map(|time| since_epoch(time).as_nanos());
        format!("{:x}-{changed:x}-{modified:x}", self.inode)
    }

    /// File times advance in ticks, so a second change within the tick of the first would leave this stamp as it is.
    pub fn is_settled_at(&self, time: SystemTime) -> bool {
        let counts_whole_seconds = since_epoch(self.changed).subsec_nanos() == 0;
        let longest_tick = Duration::from_millis(if counts_whole_seconds { 2000 } else { 100 });
        time.duration_since(self.changed).is_ok_and(|age| age > longest_tick)
    }
}

fn since_epoch(time: SystemTime) -> Duration {
    time.duration_since(UNIX_EPOCH).unwrap_or_default()
}

/// The names in a folder, or `None` if there is no such folder.
pub fn names(folder: &Path) -> Result<Option<Vec<String>>> {
    let name = |entry: io::Result<fs::DirEntry>| {
        entry?.file_name().into_string().map_err(|name| io::Error::other(format!("the name {name:?} is not UTF-8")))
    };
    if_present(folder, fs::read_dir(folder).and_then(|entries| entries.map(name).collect()))
}

pub fn folders(folder: &Path) -> Result<Option<Vec<String>>> {
    Ok(names(folder)?.map(|names| names.into_iter().filter(|name| folder.join(name).is_dir()).collect()))
}

pub fn create_private_folder(folder: &Path) -> Result<()> {
    let missing = folder.ancestors().take_while(|ancestor| !ancestor.exists()).count();
    let created = fs::DirBuilder::new().recursive(true).mode(0o700).create(folder);
    let synced = created.and_then(|()| folder.ancestors().take(missing + 1).try_for_each(sync));
    synced.map_err(|cause| cannot_write(folder, &cause))
}

/// A new file in `root`, which must exist, or in a folder directly inside that.
pub fn write_durably(root: &Path, file: &Path, bytes: &[u8]) -> Result<()> {
    let folder = file.parent().unwrap_or(root);
    let write = || {
        if folder != root {
            fs::create_dir(folder).or_else(|error| if folder.is_dir() { Ok(()) } else { Err(error) })?;
        }
        File::create_new(file)?.write_all(bytes)?;
        [file, folder, root].into_iter().try_for_each(sync)
    };
    write().map_err(|cause| cannot_write(file, &cause))
}

fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

fn cannot_write(path: &Path, cause: &io::Error) -> Error {
    let path = path.display();
    Error::external(format!("cannot write to file://{path}: {cause}; check that its disk is mounted and has room"))
}

pub fn failure(path: &Path, cause: &dyn std::fmt::Display) -> Error {
    Error::external(format!("cannot read file://{}: {cause}; check it and the server's access to it", path.display()))
}

fn if_present<T>(path: &Path, result: io::Result<T>) -> Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) if is_absent(&error) => Ok(None),
        Err(error) => Err(failure(path, &error)),
    }
}

fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::InvalidFilename)
}
