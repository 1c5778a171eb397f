//! Native tablets and the metadata database: what is written to the data directory and to volumes, and how it is committed.
//!
//! It runs no plans. `docs/storage-format.md` describes every stored byte.

mod column_type;
mod data_dir;
mod declared;
mod delegated;
mod delete_vector;
mod disk;
mod draft;
mod encoder;
mod footer_bounds;
mod garbage;
mod key_file;
mod keys;
mod merges;
mod metadata;
mod new_files;
mod parallel;
mod pruning;
mod segment_index;
mod segment_writer;
mod table;
mod tablet_draft;
mod tablets;
mod value_index;
mod version;
mod volumes;

pub use column_type::ColumnType;
pub use data_dir::DataDir;
pub use declared::{
    Aggregation, BitmapIndex, ColumnDefault, DeclaredPartition, Holds, Model, PartitionExpression, Partitioning, Period,
};
pub use delegated::{DelegatedFiles, Permit, Principal};
pub use delete_vector::decode_delete_vector;
pub use disk::{Disk, DiskCall};
pub use draft::Draft;
pub use footer_bounds::row_group_bounds;
pub use garbage::HeldFiles;
pub use keys::{KeyColumns, Keys};
pub use merges::{Merge, Merges, due_for_merge, due_to_move};
pub use metadata::{
    EndedWrite, Metadata, Migration, Peer, PeerAddress, PostgresUrl, Record, Role, Snapshot, Transaction,
};
pub use new_files::NewFiles;
pub use parallel::in_parallel;
pub use segment_index::SegmentIndex;
pub use segment_writer::{SegmentFiles, SegmentWriter, Segments, Written};
pub use table::{Column, ColumnRole, Distribution, NativeTable, Partition, Segment, bucket_of, partition_key};
pub use tablet_draft::{Address, TabletDraft};
pub use tablets::Storage;
pub use value_index::{IndexBlock, IndexKind, IndexPlace};
pub use volumes::{FileCopies, Folder, Found, StorageVolume, Tier, Tiers, VolumeCopies, VolumeId, Volumes};

/// Covers the metadata database, its records and the segment files. Raising it needs a migration.
pub const FORMAT_VERSION: i64 = 3;

#[cfg(test)]
mod tests;
