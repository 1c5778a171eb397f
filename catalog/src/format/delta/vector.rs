//! Where a Delta file's deletion vector is.

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::datatypes::{Int32Type, Int64Type};
use delta_kernel::actions::deletion_vector::DeletionVectorDescriptor;
use delta_kernel::{KernelError, KernelResult};
use hydrofoil_conf::Result;

use super::failure;
use super::live::Reading;
use crate::Deletes;
use crate::format::damaged;

/// The version byte comes first in a file.
const FIRST_OFFSET: i32 = 1;
/// The length before a vector and the checksum after it.
const FRAME_BYTES: u64 = 8;

/// Of row `row` of the kernel's live files. The kernel would only read the vector itself, which is the scan's work.
pub fn descriptor(live_files: &RecordBatch, row: usize) -> KernelResult<Option<DeletionVectorDescriptor>> {
    let vectors = live_files.column_by_name("deletionVector").and_then(|vectors| vectors.as_struct_opt());
    let vectors = vectors.ok_or_else(|| KernelError::missing_column("deletionVector"))?;
    if vectors.is_null(row) || vectors.column_by_name("storageType").is_some_and(|types| types.is_null(row)) {
        return Ok(None);
    }
    let fields = || {
        let column = |name| vectors.column_by_name(name).filter(|column| column.is_valid(row));
        let text = |name| Some(column(name)?.as_string_opt::<i32>()?.value(row));
        let int = |name| Some(column(name)?.as_primitive_opt::<Int32Type>()?.value(row));
        let cardinality = column("cardinality")?.as_primitive_opt::<Int64Type>()?.value(row);
        Some((text("storageType")?, text("pathOrInlineDv")?, int("offset"), int("sizeInBytes")?, cardinality))
    };
    let (storage, place, offset, size, cardinality) =
        fields().ok_or_else(|| KernelError::deletion_vector("its description is incomplete"))?;
    DeletionVectorDescriptor::try_new(storage.parse()?, place, offset, size, cardinality).map(Some)
}

impl Reading {
    pub(super) fn deletes(&self, vector: &DeletionVectorDescriptor) -> Result<Deletes> {
        let (size, cardinality) = (vector.size_in_bytes as usize, vector.cardinality as u64);
        let file = vector.absolute_path(&self.root.to_folder_url()?);
        if let Some(file) = file.map_err(|error| failure(&self.context, &self.root, error))? {
            let start = vector.offset.unwrap_or(FIRST_OFFSET) as u64;
            let file = self.key(file.as_str(), 0)?;
            return Ok(Deletes::Vector { file, bytes: start..start + size as u64 + FRAME_BYTES, cardinality });
        }
        // Z85 pads to a multiple of four bytes.
        let bytes = z85::decode(&vector.path_or_inline_dv).ok().and_then(|bytes| Some(bytes.get(..size)?.into()));
        let refuse = || damaged(self.root.join("_delta_log"), "a Delta log", "an inline deletion vector is not Z85");
        Ok(Deletes::InlineVector { bytes: bytes.ok_or_else(refuse)?, cardinality })
    }
}
