//! The first part of a stored path, which says whose file it is and where: `TABLE`, or `TABLE-VOLUME`.

use hydrofoil_catalog::Spot;

use super::VolumeId;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Folder {
    pub table: u64,
    pub volume: VolumeId,
}

impl Folder {
    /// `None` if no table can have that path.
    pub fn of(path: &str) -> Option<Self> {
        let (folder, _) = path.split_once('/')?;
        let (table, volume) = folder.split_once('-').unwrap_or((folder, "0"));
        Some(Self { table: table.parse().ok()?, volume: VolumeId(volume.parse().ok()?) })
    }

    pub(crate) fn path(self, writer: &str, number: impl std::fmt::Display, spot: Option<Spot>, ending: &str) -> String {
        format!("{self}/{writer}.{number}{}.{ending}", spot.map(|spot| spot.to_string()).unwrap_or_default())
    }
}

impl VolumeId {
    pub(crate) fn of(path: &str) -> Self {
        Folder::of(path).map_or(Self::BUILTIN, |folder| folder.volume)
    }
}

impl std::fmt::Display for Folder {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self.volume {
            VolumeId::BUILTIN => write!(f, "{}", self.table),
            VolumeId(volume) => write!(f, "{}-{volume}", self.table),
        }
    }
}
