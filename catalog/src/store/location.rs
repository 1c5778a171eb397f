//! Where a file or folder is.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use hydrofoil_cache::FileKey;
use hydrofoil_conf::{Error, Result};
use percent_encoding::percent_decode_str;
use url::Url;

use super::azure::Address;

const LOCAL_STORE: &str = "file://";

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Location {
    /// Such as `file://` or `s3://bucket`.
    pub(super) store: Arc<str>,
    /// Literal, with no slash at either end.
    pub(super) path: String,
}

impl Location {
    /// Reads a location as Hadoop writes it: the path is literal, not percent-encoded.
    pub fn parse(text: &str) -> Result<Self> {
        // What stands before an `@` may be a secret.
        let shown = text.rsplit('@').next().unwrap_or(text);
        let refuse = || Error::invalid(format!("\"{shown}\" is not a location; use file:///path or s3://bucket/path"));
        let (scheme, rest) =
            if text.starts_with('/') { ("file", text) } else { text.split_once(':').ok_or_else(refuse)? };
        let (host, path) = match rest.strip_prefix("//") {
            Some(rest) => rest.split_once('/').unwrap_or((rest, "")),
            None => ("", rest.strip_prefix('/').ok_or_else(refuse)?),
        };
        if host.contains('@') && scheme.starts_with("s3") {
            return Err(Error::invalid("a location holds credentials; use aws.s3.access_key and aws.s3.secret_key"));
        }
        // The bucket becomes part of a host name.
        let is_bucket = host.split('.').all(crate::cloud::is_label) && url::Host::parse(&format!("{host}.s3")).is_ok();
        let store = match scheme.to_ascii_lowercase().as_str() {
            "file" if matches!(host, "" | "localhost") => LOCAL_STORE.into(),
            "s3" | "s3a" | "s3n" if is_bucket => format!("s3://{host}").into(),
            scheme @ ("oss" | "gs") if is_bucket => format!("{scheme}://{host}").into(),
            "wasb" | "wasbs" if Address::parse(host).is_some() => format!("wasbs://{host}").into(),
            "abfs" | "abfss" if Address::parse(host).is_some() => format!("abfss://{host}").into(),
            "wasb" | "wasbs" | "abfs" | "abfss" => {
                return Err(Error::invalid(format!(
                    "\"{shown}\" is not a location in Azure; use abfss://container@account.dfs.core.windows.net/path"
                )));
            }
            scheme @ ("hdfs" | "viewfs") => super::hdfs::store_name(scheme, host)?,
            "file" | "s3" | "s3a" | "s3n" | "oss" | "gs" => return Err(refuse()),
            _ => {
                return Err(Error::unsupported(format!(
                    "{scheme}:// locations are not supported; use file://, hdfs://, s3://, oss://, gs://, abfss:// or \
                     wasbs://"
                )));
            }
        };
        Ok(Self { store, path: path.trim_matches('/').to_owned() })
    }

    /// Reads a location that a person typed: a URL is percent-decoded, and a bare path is literal.
    pub fn parse_url(text: &str) -> Result<Self> {
        let location = Self::parse(text)?;
        Ok(if text.starts_with('/') { location } else { Self { path: percent_decode(&location.path)?, ..location } })
    }

    pub fn of(file: &FileKey) -> Self {
        Self { store: file.store.clone(), path: file.path.to_string() }
    }

    /// The location that metadata stored here refers to. Remote metadata cannot name a local file.
    pub fn follow(&self, reference: &str) -> Result<Self> {
        let target = Self::parse(reference)?;
        if target.is_local() && !self.is_local() {
            return Err(Error::unsupported(format!(
                "remote metadata at {self} names the local file {target}, which is not allowed; \
                 rewrite the table with its files in object storage"
            )));
        }
        Ok(target)
    }

    pub fn join(&self, relative: &str) -> Self {
        let path = if self.path.is_empty() { relative.to_owned() } else { [&self.path, relative].join("/") };
        Self { store: self.store.clone(), path }
    }

    pub fn is_local(&self) -> bool {
        is_local(&self.store)
    }

    pub(crate) fn is_hdfs(&self) -> bool {
        self.store.starts_with("hdfs:") || self.store.starts_with("viewfs:")
    }

    /// It may not exist yet, so the nearest folder that does is resolved. It blocks on the disk.
    pub(crate) fn require_outside(&self, private: &std::path::Path) -> Result<()> {
        if !self.is_local() {
            return Ok(());
        }
        let (private, folder) = (private.canonicalize().map_err(Error::internal)?, self.local_path());
        match folder.ancestors().find_map(|ancestor| ancestor.canonicalize().ok()) {
            Some(real) if real.starts_with(private) => Err(in_private_folder(&folder.display())),
            _ => Ok(()),
        }
    }

    pub fn to_folder_url(&self) -> Result<Url> {
        let refuse = || Error::invalid(format!("{self} cannot be written as a URL; move the table"));
        let mut url = Url::parse(&format!("{}/", self.store)).map_err(|_| refuse())?;
        url.path_segments_mut().map_err(|()| refuse())?.pop_if_empty().extend(self.path.split_terminator('/')).push("");
        Ok(url)
    }

    pub(crate) fn path(&self) -> &str {
        &self.path
    }

    pub(crate) fn local_path(&self) -> PathBuf {
        format!("/{}", self.path).into()
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.store, self.path)
    }
}

pub(super) fn is_local(store: &str) -> bool {
    store == LOCAL_STORE
}

pub fn in_private_folder(place: &dyn fmt::Display) -> Error {
    Error::invalid(format!("{place} is in the server's data directory, which is private; keep files elsewhere"))
}

pub fn percent_decode(text: &str) -> Result<String> {
    let decoded = percent_decode_str(text).decode_utf8();
    Ok(decoded
        .map_err(|_| Error::invalid(format!("\"{text}\" has escapes that are not UTF-8; rename it")))?
        .into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_location_agree() {
        for text in ["/a/b%20c", "file:/a/b%20c", "file:///a/b%20c/", "file://localhost/a/b%20c"] {
            assert_eq!(Location::parse(text).unwrap().to_string(), "file:///a/b%20c");
        }
        for text in ["s3://lake/a", "s3a://lake/a/", "S3N://lake/a"] {
            assert_eq!(Location::parse(text).unwrap().to_string(), "s3://lake/a");
        }
        assert_eq!(Location::parse_url("file:///a/b%20c").unwrap().to_string(), "file:///a/b c");
        assert_eq!(
            Location::parse("s3://lake/5% #").unwrap().to_folder_url().unwrap().as_str(),
            "s3://lake/5%25%20%23/"
        );
    }

    #[test]
    fn other_locations_are_refused() {
        let message = |text| Location::parse(text).unwrap_err().message;
        assert!(message("webhdfs://namenode/a").contains("webhdfs://"));
        assert!(!message("s3://key:hunter2@lake/a").contains("hunter2"));
        for text in ["lake/a", "file://lake/a", "s3:///a", "s3://host#/a", "gs://../a", "abfs://lake@a.dfs.example/a"] {
            assert!(message(text).contains("is not a location"), "{text}");
        }
    }

    #[test]
    fn remote_metadata_cannot_name_local_files() {
        let remote = Location::parse("s3://lake/t").unwrap();
        assert!(remote.follow("file:///data/a").is_err());
        assert!(remote.follow("/data/a").is_err());
        assert!(remote.follow("s3://other/a").is_ok());
        assert!(Location::parse("/t").unwrap().follow("/data/a").is_ok());
    }
}
