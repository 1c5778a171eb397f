//! What has become of a load's rows so far.

use std::ops::AddAssign;

use hydrofoil_conf::{Error, Result};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

pub const LISTED_REJECTIONS: usize = 1000;
/// StarRocks' clients look for these words.
const TOO_MANY: &str = "too many filtered rows";

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Counts {
    pub bytes: u64,
    pub loaded: u64,
    pub rejected: u64,
    /// Dropped by WHERE.
    pub unselected: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Rejection {
    /// Such as `line 3`.
    pub place: String,
    pub reason: String,
    pub row: String,
}

pub struct Tally {
    pub(super) max_filter_ratio: f64,
    seen: Mutex<(Counts, Vec<Rejection>)>,
}

impl Counts {
    pub fn total(&self) -> u64 {
        self.loaded + self.rejected + self.unselected
    }
}

impl AddAssign for Counts {
    fn add_assign(&mut self, more: Self) {
        self.bytes += more.bytes;
        self.loaded += more.loaded;
        self.rejected += more.rejected;
        self.unselected += more.unselected;
    }
}

impl Tally {
    pub fn new(max_filter_ratio: f64) -> Self {
        Self { max_filter_ratio, seen: Mutex::default() }
    }

    pub fn counts(&self) -> Counts {
        self.seen.lock().0
    }

    pub(super) fn rejections(&self) -> Vec<Rejection> {
        self.seen.lock().1.clone()
    }

    pub fn add_bytes(&self, bytes: u64) {
        self.seen.lock().0.bytes += bytes;
    }

    pub(super) fn add(&self, counts: Counts, rejections: Vec<Rejection>) {
        let (total, listed) = &mut *self.seen.lock();
        *total += counts;
        listed.extend(rejections.into_iter().take(LISTED_REJECTIONS - listed.len()));
    }

    pub(super) fn is_doomed(&self) -> bool {
        self.max_filter_ratio == 0.0 && self.counts().rejected > 0
    }

    pub fn check(&self) -> Result<()> {
        let Counts { loaded, rejected, .. } = self.counts();
        match rejected > 0 && rejected as f64 / (loaded + rejected) as f64 > self.max_filter_ratio {
            true => Err(self.too_many("max_filter_ratio")),
            false => Ok(()),
        }
    }

    pub fn is_too_many(error: &Error) -> bool {
        error.message.starts_with(TOO_MANY)
    }

    pub fn too_many(&self, limit: &str) -> Error {
        let (counts, listed) = &*self.seen.lock();
        let first = listed.first().map(|first| format!(", the first at {}: {}", first.place, first.reason));
        Error::invalid(format!(
            "{TOO_MANY}: {} of {}{}; correct them, or raise \"{limit}\"",
            counts.rejected,
            counts.loaded + counts.rejected,
            first.unwrap_or_default()
        ))
    }

    /// A line for each rejected row. `None` if there is none.
    pub fn listing(&self) -> Option<String> {
        let (counts, listed) = &*self.seen.lock();
        let on_one_line = |text: String| {
            let shown = |mark: char| match mark.is_control() && mark != '\t' {
                true => mark.escape_default().to_string(),
                false => mark.to_string(),
            };
            text.chars().map(shown).collect::<String>() + "\n"
        };
        let lines = listed.iter().map(|Rejection { place, reason, row }| format!("{place}: {reason}. Row: {row}"));
        let unlisted = counts.rejected - listed.len() as u64;
        let rest = (unlisted > 0).then(|| format!("and {unlisted} more"));
        (counts.rejected > 0).then(|| lines.chain(rest).map(on_one_line).collect())
    }
}
