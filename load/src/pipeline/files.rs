//! Reads text files, one after another, into pieces.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use hydrofoil_cache::FileKey;
use hydrofoil_catalog::{FileAccess, TextCodec};
use hydrofoil_conf::Error;
use hydrofoil_tables::Table;

use super::{Body, Codec, Origin, Pieces, Tally, cut};
use crate::options::Options;

const READ_BYTES: u64 = 4 << 20;
const READS_AHEAD: usize = 4;

/// With its value for each of the options' `path_columns`.
pub type TextFile = (FileKey, Vec<Option<String>>);

pub fn cut_files(
    access: Arc<dyn FileAccess>,
    files: Vec<TextFile>,
    (table, options): (Table, Options),
    tally: &Arc<Tally>,
) -> Pieces {
    let tally = Arc::clone(tally);
    let pieces = stream::iter(files).map(move |(file, path_values)| {
        let codec = TextCodec::of(&file.path).map_err(|error| error.context(&file))?.map(Codec::Text);
        let origin = Arc::new(Origin { name: Some(file.to_string()), path_values });
        Ok::<_, Error>(cut(body(Arc::clone(&access), file), (&table, &options), codec, origin, &tally))
    });
    pieces.try_flatten().boxed()
}

fn body(access: Arc<dyn FileAccess>, file: FileKey) -> Body {
    let starts = (0..file.size).step_by(READ_BYTES as usize);
    let read = move |start: u64| {
        let (access, file) = (Arc::clone(&access), file.clone());
        async move {
            let range = start..file.size.min(start + READ_BYTES);
            access.read(&file, &[range]).await?.pop().ok_or_else(|| Error::internal("a read returned no buffer"))
        }
    };
    stream::iter(starts).map(read).buffered(READS_AHEAD).boxed()
}
