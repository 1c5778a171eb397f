//! Where a stripe's streams are, and those that were fetched.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use bytes::Bytes;
use hydrofoil_catalog::{FileAccess, OrcColumn, OrcStripe, OrcTail, damaged_orc};
use hydrofoil_conf::Result;
use orc_rust::proto::column_encoding::Kind as EncodingKind;
use orc_rust::proto::stream::Kind;
use orc_rust::proto::{ColumnEncoding, StripeFooter};

use super::runs::{Integers, Sign};

pub(super) struct Layout {
    /// By column and kind. Indexes are left out.
    places: BTreeMap<(usize, Kind), Range<u64>>,
    encodings: Vec<ColumnEncoding>,
    zone: Option<String>,
}

pub(super) struct Streams<'a> {
    pub tail: &'a OrcTail,
    pub refuses_nanoseconds: bool,
    layout: &'a Layout,
    stored: HashMap<(usize, Kind), Bytes>,
}

impl Layout {
    pub fn new(footer: StripeFooter, stripe: &OrcStripe) -> Result<Self> {
        let (mut places, mut start) = (BTreeMap::new(), stripe.streams.start);
        for stream in &footer.streams {
            let end = start.saturating_add(stream.length());
            let kind = Kind::try_from(stream.kind.unwrap_or_default());
            if let Ok(kind @ (Kind::Present | Kind::Data | Kind::Length | Kind::DictionaryData | Kind::Secondary)) =
                kind
                && end > start
                && places.insert((stream.column() as usize, kind), start..end).is_some()
            {
                return Err(damaged_orc("a stripe has a stream twice"));
            }
            start = end;
        }
        if start != stripe.streams.end {
            return Err(damaged_orc("a stripe's streams do not fill it"));
        }
        Ok(Self { places, encodings: footer.columns, zone: footer.writer_timezone })
    }

    pub fn memory_bytes(&self) -> usize {
        const BYTES_PER_ENTRY: usize = 48;
        BYTES_PER_ENTRY * (self.places.len() + self.encodings.len())
    }

    pub async fn fetch<'a>(
        &'a self,
        columns: impl Iterator<Item = &'a OrcColumn>,
        tail: &'a OrcTail,
        files: &dyn FileAccess,
    ) -> Result<Streams<'a>> {
        let (mut keys, mut ranges) = (Vec::new(), Vec::new());
        for OrcColumn { ids, .. } in columns {
            for (key, range) in self.places.range((ids.start, Kind::Present)..(ids.end, Kind::Present)) {
                keys.push(*key);
                ranges.push(range.clone());
            }
        }
        let buffers = files.read(&tail.file, &ranges).await?;
        Ok(Streams { tail, refuses_nanoseconds: false, layout: self, stored: keys.into_iter().zip(buffers).collect() })
    }
}

impl Streams<'_> {
    /// Uncompressed. Writers leave out an empty stream.
    pub fn bytes(&self, column: &OrcColumn, kind: Kind) -> Result<Bytes> {
        self.stored.get(&(column.ids.start, kind)).map_or(Ok(Bytes::new()), |stored| self.tail.codec.stream(stored))
    }

    pub fn integers(&self, column: &OrcColumn, kind: Kind, sign: Sign) -> Result<Integers> {
        let is_v2 = matches!(self.encoding(column)?.0, EncodingKind::DirectV2 | EncodingKind::DictionaryV2);
        Ok(Integers::new(self.bytes(column, kind)?, is_v2, sign))
    }

    /// `None` if the column has no dictionary.
    pub fn dictionary_size(&self, column: &OrcColumn) -> Result<Option<usize>> {
        let (kind, size) = self.encoding(column)?;
        Ok(matches!(kind, EncodingKind::Dictionary | EncodingKind::DictionaryV2).then_some(size))
    }

    pub fn writer_zone(&self) -> Option<&str> {
        self.layout.zone.as_deref().filter(|zone| !zone.is_empty())
    }

    fn encoding(&self, column: &OrcColumn) -> Result<(EncodingKind, usize)> {
        let known = || {
            let encoding = self.layout.encodings.get(column.ids.start)?;
            Some((EncodingKind::try_from(encoding.kind.unwrap_or_default()).ok()?, encoding.dictionary_size() as usize))
        };
        known().ok_or_else(|| damaged_orc("it has no known encoding"))
    }
}
