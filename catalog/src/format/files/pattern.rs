//! Paths with Hadoop's wildcards: `*`, `?`, `[a-z]`, `[^a]` and `{a,b}`. None of them matches a slash.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use hydrofoil_cache::FileKey;
use hydrofoil_conf::{Error, Result};
use regex::Regex;

use crate::blocking;
use crate::format::CONCURRENT_REQUESTS;
use crate::store::{Location, Stores, Survey, in_private_folder, is_hidden};

const SPECIAL: [char; 5] = ['*', '?', '[', '{', '\\'];
const MOST_FOLDERS: usize = 100_000;

pub struct PathPattern {
    whole: Location,
    /// The deepest folder that holds every match.
    root: Location,
    folders: Vec<Name>,
    file: Name,
}

enum Name {
    Literal(String),
    Wild(Regex),
}

impl PathPattern {
    pub fn new(path: &str) -> Result<Self> {
        let whole = Location::parse(path)?;
        let fixed = path[..path.find(SPECIAL).unwrap_or(path.len())].rfind('/').map_or(0, |slash| slash + 1);
        let (folders, file) = path[fixed..].rsplit_once('/').unwrap_or(("", &path[fixed..]));
        let folders = folders.split_terminator('/').map(Name::new).collect::<Result<_>>()?;
        Ok(Self { whole, root: Location::parse(&path[..fixed])?, folders, file: Name::new(file)? })
    }

    /// In order, and at least one. Empty files are left out.
    pub async fn files(&self, stores: &Arc<Stores>, private: &Path) -> Result<Vec<FileKey>> {
        let mut folders = vec![self.root.clone()];
        for name in &self.folders {
            folders = name.folders_in(folders, stores).await?;
        }
        let list = |folder: Location| async move {
            let mut files = Survey::new(stores.clone()).files(&folder, "", |_| true).await?;
            files.retain(|file| !file.is_folder() && self.file.matches(&file.name));
            Ok::<_, Error>(files)
        };
        let listed: Vec<_> = stream::iter(folders).map(list).buffered(CONCURRENT_REQUESTS).try_concat().await?;
        if listed.is_empty() {
            return Err(Error::invalid(format!(
                "no file matches {self}; correct \"path\", and for the files in a folder end it with /*"
            )));
        }
        let mut files: Vec<_> = listed.into_iter().map(|file| file.key).filter(|file| file.size > 0).collect();
        if files.is_empty() {
            return Err(Error::invalid(format!("every file that matches {self} is empty; write it again")));
        }
        files.sort_by(|a, b| a.path.cmp(&b.path));
        if !self.root.is_local() {
            return Ok(files);
        }
        let private = private.to_owned();
        blocking(move || require_outside(&private, &files).map(|()| files)).await
    }
}

impl fmt::Display for PathPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.whole.fmt(f)
    }
}

impl Name {
    fn new(text: &str) -> Result<Self> {
        if !text.contains(SPECIAL) {
            return Ok(Self::Literal(text.to_owned()));
        }
        let (mut expression, mut is_in_class, mut open_braces) = (String::new(), false, 0);
        let mut characters = text.chars().peekable();
        while let Some(character) = characters.next() {
            match (character, is_in_class) {
                ('\\', _) => expression += &regex::escape(&characters.next().unwrap_or('\\').to_string()),
                ('*', false) => expression += ".*",
                ('?', false) => expression += ".",
                ('[', false) => {
                    is_in_class = true;
                    expression += characters.next_if(|next| "!^".contains(*next)).map_or("[", |_| "[^");
                }
                (']' | '-', true) => {
                    is_in_class = character == '-';
                    expression.push(character);
                }
                ('{', false) => {
                    open_braces += 1;
                    expression += "(";
                }
                (',', false) if open_braces > 0 => expression += "|",
                ('}', false) if open_braces > 0 => {
                    open_braces -= 1;
                    expression += ")";
                }
                _ => expression += &regex::escape(&character.to_string()),
            }
        }
        Regex::new(&format!("(?s)^{expression}$")).map(Self::Wild).map_err(|_| {
            Error::invalid(format!("the wildcard \"{text}\" is malformed; close each [ and {{, or put \\\\ before it"))
        })
    }

    /// A wildcard passes over writers' bookkeeping, such as `_SUCCESS` and `.part-0.crc`.
    fn matches(&self, name: &str) -> bool {
        match self {
            Self::Literal(literal) => name == literal,
            Self::Wild(expression) => !is_hidden(name) && expression.is_match(name),
        }
    }

    async fn folders_in(&self, parents: Vec<Location>, stores: &Stores) -> Result<Vec<Location>> {
        if let Self::Literal(name) = self {
            return Ok(parents.iter().map(|parent| parent.join(name)).collect());
        }
        let list = |parent: Location| async move {
            let names = stores.folders(&parent).await?.unwrap_or_default();
            Ok::<Vec<_>, Error>(names.iter().filter(|name| self.matches(name)).map(|name| parent.join(name)).collect())
        };
        let (mut listings, mut folders) = (stream::iter(parents).map(list).buffered(CONCURRENT_REQUESTS), Vec::new());
        while let Some(more) = listings.try_next().await? {
            folders.extend(more);
            if folders.len() > MOST_FOLDERS {
                return Err(Error::invalid(format!("\"path\" matches over {MOST_FOLDERS} folders; narrow it")));
            }
        }
        Ok(folders)
    }
}

/// The data directory holds the catalogs' secrets.
fn require_outside(private: &Path, files: &[FileKey]) -> Result<()> {
    let private = private.canonicalize().map_err(Error::internal)?;
    let is_inside =
        |file: &&FileKey| Path::new("/").join(&*file.path).canonicalize().is_ok_and(|real| real.starts_with(&private));
    files.iter().find(is_inside).map_or(Ok(()), |file| Err(in_private_folder(file)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wildcards_match_as_in_hadoop() {
        for (pattern, hit, miss) in [
            ("*.csv", "a b.csv", "a.csv.gz"),
            ("*", "_day=1", "_SUCCESS"),
            ("a?(1)", "aé(1)", "a(1)"),
            ("[a-c]x", "bx", "-x"),
            ("[^a]", "b", "a"),
            ("[!a]", "!", "a"),
            ("{a,b{1,2}},c", "b2,c", "a"),
            (r"a\[1]", "a[1]", "a1"),
        ] {
            let name = Name::new(pattern).unwrap();
            assert!(name.matches(hit) && !name.matches(miss), "{pattern}");
        }
        assert!(Name::new("[a").is_err() && Name::new("{a").is_err());
    }
}
