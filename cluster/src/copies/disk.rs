//! The copies that a worker keeps in its data directory.
//!
//! Each is its file's bytes and then a checksum for each block, so damage is found where another copy can stand in.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use hydrofoil_catalog::{Listing, Stamp};
use hydrofoil_conf::{Error, Result};
use parking_lot::Mutex;
use uuid::Uuid;

const FOLDER: &str = "replicas";
/// Copies that are not whole yet.
const INCOMING: &str = "incoming";
const BLOCK_BYTES: u64 = 64 << 10;
const CHECKSUM_BYTES: u64 = 4;

/// Its methods block. Each takes the folder of a volume, and paths in that.
pub(crate) struct CopyDisk {
    root: PathBuf,
    process: Uuid,
    notes: Mutex<Notes>,
}

#[derive(Default)]
struct Notes {
    verifications: u64,
    /// The count of verifications after each copy's last.
    verified: HashMap<PathBuf, u64>,
    damaged: HashSet<PathBuf>,
}

impl CopyDisk {
    pub fn open(data_dir: &Path) -> Self {
        let root = data_dir.join(FOLDER);
        _ = fs::remove_dir_all(root.join(INCOMING));
        Self { root, process: Uuid::new_v4(), notes: Mutex::default() }
    }

    pub fn write(&self, volume: &str, path: &str, bytes: &[u8]) -> Result<()> {
        let (copy, incoming) = (self.locate(volume, path)?, self.root.join(INCOMING).join(Uuid::new_v4().to_string()));
        let checksums = bytes.chunks(BLOCK_BYTES as usize).flat_map(|block| crc32fast::hash(block).to_le_bytes());
        let write = || {
            [&incoming, &copy].into_iter().filter_map(|file| file.parent()).try_for_each(fs::create_dir_all)?;
            let mut file = File::create_new(&incoming)?;
            file.write_all(bytes)?;
            file.write_all(&Vec::from_iter(checksums))?;
            file.sync_all()?;
            fs::rename(&incoming, &copy)?;
            // Up to the data directory, since whoever made a folder may not have synced it yet.
            copy.ancestors().skip(1).take(4).try_for_each(|folder| File::open(folder)?.sync_all())
        };
        write().map_err(|cause| {
            _ = fs::remove_file(&incoming);
            Error::external(format!("cannot write {}: {cause}; check the disk's free space", copy.display()))
        })?;
        self.notes.lock().damaged.remove(&copy);
        Ok(())
    }

    /// The ranges end to end, or else the whole file.
    pub fn read(&self, volume: &str, path: &str, ranges: Option<&[Range<u64>]>) -> Result<Vec<u8>> {
        let copy = self.locate(volume, path)?;
        read_checked(&copy, ranges).map_err(|cause| {
            // Any other failure, such as too many open files, says nothing of the copy.
            const EIO: i32 = 5;
            if matches!(cause.kind(), ErrorKind::InvalidData | ErrorKind::UnexpectedEof)
                || cause.raw_os_error() == Some(EIO)
            {
                tracing::warn!("{} is damaged: {cause}", copy.display());
                self.notes.lock().damaged.insert(copy);
            }
            Error::external(if cause.kind() == ErrorKind::NotFound {
                "it has none".to_owned()
            } else {
                cause.to_string()
            })
        })
    }

    pub fn verify(&self, volume: &str, path: &str) -> Result<()> {
        // First, so that a trim comes either before the read or not at all.
        {
            let mut notes = self.notes.lock();
            notes.verifications += 1;
            let count = notes.verifications;
            notes.verified.insert(self.locate(volume, path)?, count);
        }
        self.read(volume, path, None).map(drop).map_err(|error| error.context(format_args!("cannot verify {path}")))
    }

    pub fn has(&self, volume: &str, path: &str) -> Result<bool> {
        let copy = self.locate(volume, path)?;
        Ok(copy.is_file() && !self.notes.lock().damaged.contains(&copy))
    }

    pub fn list(&self, volume: &str) -> Result<Listing> {
        let (stamp, damaged) = {
            let notes = self.notes.lock();
            (Stamp { process: self.process, verifications: notes.verifications }, notes.damaged.clone())
        };
        let (folder, mut listing) = (self.root.join(plain(volume)?), Listing { stamp, paths: vec![], damaged: vec![] });
        for table in names_in(&folder)? {
            for path in names_in(&folder.join(&table))?.into_iter().map(|name| format!("{table}/{name}")) {
                if damaged.contains(&folder.join(&path)) { &mut listing.damaged } else { &mut listing.paths }
                    .push(path);
            }
        }
        Ok(listing)
    }

    /// With `listed`, it is refused if the copy has been verified since.
    pub fn remove(&self, volume: &str, path: &str, listed: Option<Stamp>) -> Result<()> {
        let (copy, mut notes) = (self.locate(volume, path)?, self.notes.lock());
        let is_outdated = |stamp: Stamp| {
            stamp.process != self.process || notes.verified.get(&copy).is_some_and(|at| *at > stamp.verifications)
        };
        if listed.is_some_and(is_outdated) {
            return Err(Error::external(format!("its copy of {path} may be counted on")));
        }
        notes.verified.remove(&copy);
        notes.damaged.remove(&copy);
        match fs::remove_file(&copy) {
            Err(cause) if cause.kind() != ErrorKind::NotFound => {
                Err(Error::external(format!("cannot delete {}: {cause}", copy.display())))
            }
            _ => Ok(()),
        }
    }

    fn locate(&self, volume: &str, path: &str) -> Result<PathBuf> {
        let (table, name) = path.split_once('/').unwrap_or_default();
        Ok(self.root.join(plain(volume)?).join(plain(table)?).join(plain(name)?))
    }
}

fn plain(name: &str) -> Result<&str> {
    match name.is_empty() || name.starts_with('.') || name.contains('/') {
        true => Err(Error::internal(format!("`{name}` is no part of a stored path"))),
        false => Ok(name),
    }
}

fn names_in(folder: &Path) -> Result<Vec<String>> {
    let name = |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into_owned());
    match fs::read_dir(folder).and_then(|entries| entries.map(name).collect()) {
        Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(Vec::new()),
        names => names.map_err(|cause| Error::external(format!("cannot list {}: {cause}", folder.display()))),
    }
}

fn read_checked(copy: &Path, ranges: Option<&[Range<u64>]>) -> io::Result<Vec<u8>> {
    let damaged = |cause: &str| io::Error::new(ErrorKind::InvalidData, cause);
    let file = File::open(copy)?;
    let length = file.metadata()?.len();
    let size = length.saturating_sub(length.div_ceil(BLOCK_BYTES + CHECKSUM_BYTES) * CHECKSUM_BYTES);
    let read = |range: Range<u64>| {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        file.read_exact_at(&mut bytes, range.start).map(|()| bytes)
    };
    let (whole, mut answer) = (0..size, Vec::new());
    for range in ranges.unwrap_or(std::slice::from_ref(&whole)) {
        if size == 0 || range.start > range.end || range.end > size {
            return Err(damaged("its copy is too short"));
        }
        let (first, end) = (range.start / BLOCK_BYTES, range.end.div_ceil(BLOCK_BYTES));
        let blocks = read(first * BLOCK_BYTES..size.min(end * BLOCK_BYTES))?;
        let checksums = read(size + first * CHECKSUM_BYTES..size + end * CHECKSUM_BYTES)?;
        if !blocks.chunks(BLOCK_BYTES as usize).flat_map(|block| crc32fast::hash(block).to_le_bytes()).eq(checksums) {
            return Err(damaged("its copy fails a checksum"));
        }
        if ranges.is_none() {
            return Ok(blocks);
        }
        answer.extend_from_slice(&blocks[(range.start % BLOCK_BYTES) as usize..][..(range.end - range.start) as usize]);
    }
    Ok(answer)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_are_read_back_and_damage_is_listed_until_the_copy_is_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let (disk, copy) = (CopyDisk::open(folder.path()), folder.path().join("replicas/v/1-2/file"));
        for size in [1, 65_535, 65_536, 65_537, 200_000] {
            let bytes = Vec::from_iter((0..size).map(|at| (at % 251) as u8));
            disk.write("v", "1-2/file", &bytes).unwrap();
            assert_eq!(disk.list("v").unwrap().paths, ["1-2/file"]);
            assert_eq!(disk.read("v", "1-2/file", None).unwrap(), bytes);
            let (middle, end) = (size as u64 / 2, size as u64);
            let read = disk.read("v", "1-2/file", Some(&[middle..end, end..end, 0..1])).unwrap();
            assert_eq!(read, [&bytes[size / 2..], &bytes[..1]].concat());

            let stored = fs::read(&copy).unwrap();
            let mut flipped = stored.clone();
            flipped[size - 1] ^= 1;
            for damaged in [&flipped[..], &stored[..stored.len() - 1], &[]] {
                fs::write(&copy, damaged).unwrap();
                assert!(disk.verify("v", "1-2/file").is_err(), "{size}");
            }
            assert_eq!(disk.list("v").unwrap().damaged, ["1-2/file"]);
        }
        assert!(disk.write("v", "../file", b"x").is_err());
    }

    /// Two leaders may each verify the copy that the other is about to trim.
    #[test]
    fn a_trim_is_refused_if_the_copy_was_verified_or_the_worker_restarted_since_the_listing() {
        let folder = tempfile::tempdir().unwrap();
        let disk = CopyDisk::open(folder.path());
        disk.write("v", "1-2/file", b"rows").unwrap();
        let listed = disk.list("v").unwrap().stamp;
        assert!(CopyDisk::open(folder.path()).remove("v", "1-2/file", Some(listed)).is_err());
        disk.verify("v", "1-2/file").unwrap();
        assert!(disk.remove("v", "1-2/file", Some(listed)).is_err());
        disk.remove("v", "1-2/file", Some(disk.list("v").unwrap().stamp)).unwrap();
        assert!(disk.list("v").unwrap().paths.is_empty());
    }
}
