//! Lists of rejected rows, as files. Clients fetch them without a login, so each has a name that cannot be guessed.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use uuid::Uuid;

use crate::Loads;
use crate::pipeline::Tally;

const KEPT_FOR: Duration = Duration::from_secs(3 * 86_400);
const MOST_FILES: usize = 1000;

impl Loads {
    /// `None` if there is no such list, or no longer.
    pub async fn rejected_rows(&self, name: &str) -> Option<String> {
        tokio::fs::read_to_string(self.rejected_path(name.parse().ok()?)).await.ok()
    }

    /// A URL, or without a server a path. `site` is the server as the client names it.
    pub fn rejected_address(&self, name: Uuid, site: Option<&str>) -> String {
        match site.or(self.site.get().map(String::as_str)) {
            Some(site) => format!("{site}/api/_load_error_log?file={}", name.simple()),
            None => self.rejected_path(name).display().to_string(),
        }
    }

    /// A load does not fail for want of its list.
    pub(crate) async fn save_rejected(&self, tally: &Tally) -> Option<Uuid> {
        let (listing, name) = (tally.listing()?, Uuid::new_v4());
        let path = self.rejected_path(name);
        let saved = tokio::task::spawn_blocking(move || {
            path.parent().map_or(Ok(()), make_room)?;
            fs::write(path, listing)
        });
        saved.await.ok()?.inspect_err(|cause| tracing::warn!("cannot save rejected rows: {cause}")).ok().map(|()| name)
    }

    fn rejected_path(&self, name: Uuid) -> PathBuf {
        self.tables.storage.path().join("rejected").join(name.simple().to_string())
    }
}

fn make_room(folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let ours = fs::read_dir(folder)?
        .flatten()
        .filter(|file| file.file_name().to_str().is_some_and(|name| name.parse::<Uuid>().is_ok()));
    let age = |file: &fs::DirEntry| file.metadata().ok()?.modified().ok()?.elapsed().ok();
    let mut files: Vec<_> = ours.filter_map(|file| Some((age(&file)?, file.path()))).collect();
    files.sort();
    for (_, (_, path)) in files.iter().enumerate().filter(|(rank, (age, _))| rank + 1 >= MOST_FILES || *age > KEPT_FOR)
    {
        // Another load may have removed it.
        _ = fs::remove_file(path);
    }
    Ok(())
}
