//! Deletion vectors. Iceberg took its layout from Delta, so one decoder reads both.

use std::ops::Range;
use std::sync::Arc;

use hydrofoil_cache::FileKey;
use hydrofoil_catalog::FileAccess;
use hydrofoil_conf::Result;
use hydrofoil_storage::decode_delete_vector;
use roaring::{RoaringBitmap, RoaringTreemap};

use super::damaged;
use crate::scan::parquet_file::{read_one, with_real_size};

const MAGIC: [u8; 4] = [0xD1, 0xD3, 0x39, 0x64];

/// A native tablet's, with the bytes that it takes.
pub async fn read_bitmap(files: Arc<dyn FileAccess>, file: FileKey) -> Result<(RoaringBitmap, usize)> {
    let bytes = read_one(files.as_ref(), &file, 0..file.size).await?;
    Ok((decode_delete_vector(&file.path, &bytes)?, bytes.len()))
}

pub async fn read(
    files: Arc<dyn FileAccess>,
    file: FileKey,
    range: Range<u64>,
    cardinality: u64,
) -> Result<(RoaringBitmap, usize)> {
    let (files, range) = (files.as_ref(), &range);
    let read = |file: FileKey| async move { read_one(files, &file, range.clone()).await };
    let bytes = with_real_size(&file, files, read).await?;
    let rows = unframe(&bytes).and_then(|vector| decode(vector, cardinality));
    Ok((rows.map_err(|cause| damaged(&file, cause))?, bytes.len()))
}

/// What lies between the length and the checksum.
fn unframe(bytes: &[u8]) -> Result<&[u8], String> {
    let parts = bytes.split_first_chunk().and_then(|(length, rest)| Some((length, rest.split_last_chunk()?)));
    match parts {
        Some((length, (vector, checksum))) if u32::from_be_bytes(*length) as usize == vector.len() => {
            let is_intact = crc32fast::hash(vector) == u32::from_be_bytes(*checksum);
            is_intact.then_some(vector).ok_or_else(|| "a deletion vector's checksum differs".to_owned())
        }
        _ => Err("a deletion vector does not have the length that the table records".to_owned()),
    }
}

pub fn decode(vector: &[u8], cardinality: u64) -> Result<RoaringBitmap, String> {
    let bitmap = vector.strip_prefix(&MAGIC).ok_or("a deletion vector is not in Roaring's portable form")?;
    let rows = RoaringTreemap::deserialize_from(bitmap).map_err(|cause| format!("in a deletion vector, {cause}"))?;
    if rows.len() != cardinality {
        return Err(format!("a deletion vector has {} rows, and the table records {cardinality}", rows.len()));
    }
    // No file that is read has rows beyond these.
    Ok(rows.bitmaps().find(|(high_bits, _)| *high_bits == 0).map(|(_, rows)| rows.clone()).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Rows 3 and 7, laid out by the Puffin and Roaring specifications.
    fn framed() -> Vec<u8> {
        let bitmap = [0x3A, 0x30, 0, 0, 1, 0, 0, 0, 0, 0, 1, 0, 16, 0, 0, 0, 3, 0, 7, 0];
        let vector = [&MAGIC[..], &1u64.to_le_bytes(), &[0; 4], &bitmap].concat();
        [&36u32.to_be_bytes()[..], &vector, &crc32fast::hash(&vector).to_be_bytes()].concat()
    }

    #[test]
    fn a_vector_gives_its_rows() {
        assert_eq!(decode(unframe(&framed()).unwrap(), 2), Ok([3, 7].into()));
    }

    #[test]
    fn any_damage_is_noticed() {
        let intact = framed();
        for position in 0..intact.len() {
            let mut flipped = intact.clone();
            flipped[position] ^= 1;
            assert!(unframe(&flipped).is_err() && unframe(&intact[..position]).is_err(), "{position}");
        }
        let vector = unframe(&intact).unwrap();
        assert!(decode(vector, 3).is_err() && decode(&vector[1..], 2).is_err() && decode(&vector[..20], 2).is_err());
    }
}
