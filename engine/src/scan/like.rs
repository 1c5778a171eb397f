//! `LIKE` patterns with text on both sides of a `%`, for which Arrow compiles a regular expression in every batch.

use std::sync::Arc;

use datafusion::arrow::array::{Array, StringViewArray};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{Column, LikeExpr, Literal};
use memchr::memmem::Finder;

#[derive(Debug)]
pub(super) struct Like {
    start: String,
    middle: Vec<Finder<'static>>,
    end: String,
    is_negated: bool,
}

impl Like {
    /// If the expression matches a column with a constant whose only wildcard is `%`.
    pub fn of(expression: &Arc<dyn PhysicalExpr>) -> Option<Self> {
        let like = expression
            .downcast_ref::<LikeExpr>()
            .filter(|like| like.expr().is::<Column>() && !like.case_insensitive())?;
        Self::new(like.pattern().downcast_ref::<Literal>()?.value().try_as_str()??, like.negated())
    }

    fn new(pattern: &str, is_negated: bool) -> Option<Self> {
        let (start, rest) = pattern.split_once('%').filter(|_| !pattern.contains(['_', '\\']))?;
        let (middle, end) = rest.rsplit_once('%')?;
        let middle =
            middle.split('%').filter(|part| !part.is_empty()).map(|part| Finder::new(part).into_owned()).collect();
        Some(Self { start: start.into(), middle, end: end.into(), is_negated })
    }

    /// A NULL does not pass.
    pub fn test(&self, texts: &StringViewArray) -> BooleanBuffer {
        let passed = BooleanBuffer::collect_bool(texts.len(), |row| self.matches(texts.value(row)) != self.is_negated);
        texts.nulls().map_or_else(|| passed.clone(), |nulls| &passed & nulls.inner())
    }

    fn matches(&self, mut text: &str) -> bool {
        if !self.start.is_empty() || !self.end.is_empty() {
            let Some(inner) = text.strip_prefix(&self.start).and_then(|rest| rest.strip_suffix(&self.end)) else {
                return false;
            };
            text = inner;
        }
        self.middle
            .iter()
            .try_fold(text.as_bytes(), |rest, part| Some(&rest[part.find(rest)? + part.needle().len()..]))
            .is_some()
    }
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::compute::{like, nlike};

    use super::*;

    #[test]
    fn every_short_pattern_agrees_with_arrow() {
        let words = |letters: &[char], most: usize| {
            let longer = |words: &Vec<String>| {
                Some(
                    words.iter().flat_map(|word| letters.iter().map(move |letter| format!("{word}{letter}"))).collect(),
                )
            };
            std::iter::successors(Some(vec![String::new()]), longer).take(most + 1).flatten().collect::<Vec<_>>()
        };
        let texts: StringViewArray = words(&['a', 'é', '\n'], 4).into_iter().map(Some).chain([None]).collect();
        let mut tested = 0;
        for (pattern, is_negated) in words(&['a', 'é', '%'], 5).iter().zip([false, true].into_iter().cycle()) {
            let Some(ours) = Like::new(pattern, is_negated) else { continue };
            let theirs = if is_negated { nlike } else { like }(&texts, &StringViewArray::new_scalar(pattern)).unwrap();
            assert!(ours.test(&texts).iter().eq(theirs.iter().map(|verdict| verdict == Some(true))), "{pattern}");
            tested += 1;
        }
        assert!(tested > 100);
    }
}
