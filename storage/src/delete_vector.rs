//! A segment's deleted row numbers. The file is plain Roaring, so its checksum is in its name.

use hydrofoil_catalog::REPAIR_SEGMENT;
use hydrofoil_conf::{Error, Result};
use roaring::RoaringBitmap;

/// The end of the file's name, and its bytes.
pub(crate) fn encode(rows: &RoaringBitmap) -> Result<(String, Vec<u8>)> {
    let mut bytes = Vec::with_capacity(rows.serialized_size());
    rows.serialize_into(&mut bytes).map_err(Error::internal)?;
    Ok((format!("deleted-{}", checksum(&bytes)), bytes))
}

pub fn decode_delete_vector(path: &str, bytes: &[u8]) -> Result<RoaringBitmap> {
    let is_intact = path.rsplit_once(".deleted-").is_none_or(|(_, recorded)| recorded == checksum(bytes));
    let rows = is_intact.then(|| RoaringBitmap::deserialize_from(bytes).ok()).flatten();
    rows.ok_or_else(|| Error::external(format!("delete vector {path} is damaged; {REPAIR_SEGMENT}")))
}

fn checksum(bytes: &[u8]) -> String {
    format!("{:08x}", crc32fast::hash(bytes))
}
