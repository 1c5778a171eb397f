//! The data directory: private to its owner, and open in one process at a time.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use hydrofoil_conf::{Error, Result};

const LOCK_FILE: &str = "hydrofoil.lock";

#[derive(Debug)]
pub struct DataDir {
    path: PathBuf,
    lock: File,
}

impl DataDir {
    pub fn lock(path: &Path) -> Result<Self> {
        let failed = |cause: io::Error| {
            Error::external(format!("cannot open data directory {}: {cause}; check --data-dir", path.display()))
        };
        fs::create_dir_all(path).map_err(failed)?;
        let path = path.canonicalize().map_err(failed)?;
        let lock_path = path.join(LOCK_FILE);
        // Unknown files under our folders are collected as garbage, so a stranger's folders must not be adopted.
        let taken = ["tablets", "spill", "cache"].into_iter().find(|folder| path.join(folder).exists());
        if let (Some(folder), false) = (taken, lock_path.exists()) {
            return Err(Error::invalid(format!(
                "{} is not a Hydrofoil data directory, yet has a `{folder}` folder; pass an empty or new --data-dir",
                path.display()
            )));
        }
        let lock = File::options().create(true).append(true).open(&lock_path).map_err(failed)?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::Error(cause)) => return Err(failed(cause)),
            Err(TryLockError::WouldBlock) => {
                return Err(Error::invalid(format!(
                    "data directory {} is in use by another Hydrofoil process (pid {}); connect to it with \
                     `hydrofoil sql --host 127.0.0.1`, stop it, or pass another --data-dir",
                    path.display(),
                    fs::read_to_string(&lock_path).unwrap_or_default(),
                )));
            }
        }
        lock.set_len(0).and_then(|()| write!(&lock, "{}", std::process::id())).map_err(failed)?;
        fs::set_permissions(&path, Permissions::from_mode(0o700)).map_err(failed)?;
        Ok(Self { path, lock })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for DataDir {
    fn drop(&mut self) {
        // Closing is not enough while a child process that is being started shares the file.
        _ = self.lock.unlock();
    }
}

/// A new file or folder survives a power cut only once its parent is synced.
pub(crate) fn sync_path(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}
