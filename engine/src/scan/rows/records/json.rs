//! JSON objects, one after another or in an array, with any white space between and within them.

use std::ops::Range;

use hydrofoil_catalog::JsonSyntax;
use hydrofoil_conf::{Error, Result};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::shape::{MOST_MEMBERS, Shape};
use super::{SAMPLING_ADVICE, Window, at_line, line_breaks};
use crate::scan::parquet_file::BATCH_ROWS;
use crate::scan::rows::columns::Columns;
use crate::scan::rows::json::{self, excerpt};

#[derive(Default, Clone, Copy)]
pub struct JsonParser {
    last: Last,
    skips_nulls: bool,
}

#[derive(Default, Clone, Copy, PartialEq)]
enum Last {
    #[default]
    OutsideArray,
    Bracket,
    Element,
    Comma,
}

pub struct JsonObjects {
    text: String,
    first_line: usize,
    places: Vec<Range<usize>>,
}

impl JsonParser {
    /// With `skips_nulls`, a `null` may stand where an object could, and is no row.
    pub fn new(skips_nulls: bool) -> Self {
        Self { last: Last::OutsideArray, skips_nulls }
    }

    /// With the length of the text that they take up.
    pub fn parse(&mut self, window: &Window) -> Result<(JsonObjects, usize)> {
        let (text, mut at, mut places) = (window.text, 0, Vec::new());
        loop {
            at = text.len() - text[at..].trim_ascii_start().len();
            let after_value = if self.last == Last::OutsideArray { self.last } else { Last::Element };
            let (length, next) = match (text.as_bytes().get(at), self.last) {
                (None, Last::Bracket | Last::Element | Last::Comma) if window.is_last => {
                    return Err(at_line(
                        window.line_at(at),
                        "the array is never closed; check that it was written in full",
                    ));
                }
                (None, _) => break,
                (Some(b'['), Last::OutsideArray) => (1, Last::Bracket),
                (Some(b']'), Last::Bracket | Last::Element) => (1, Last::OutsideArray),
                (Some(b','), Last::Element) => (1, Last::Comma),
                (Some(b'{'), Last::OutsideArray | Last::Bracket | Last::Comma) => {
                    let length = match <&RawValue>::deserialize(&mut serde_json::Deserializer::from_str(&text[at..])) {
                        Ok(object) => object.get().len(),
                        // A number that is cut after its sign or point is not reported as cut.
                        Err(cause) if !window.is_last && (cause.is_eof() || is_at_end(&cause, &text[at..])) => break,
                        Err(cause) => return Err(malformed(&cause, window.line_at(at))),
                    };
                    places.push(at..at + length);
                    (length, after_value)
                }
                (Some(b'n'), _) if !window.is_last && text.len() - at < "null".len() => break,
                (Some(b'n'), last) if self.skips_nulls && last != Last::Element && text[at..].starts_with("null") => {
                    ("null".len(), after_value)
                }
                (_, last) => {
                    let wanted = if last == Last::Element { "a comma or ]" } else { "a JSON object" };
                    let found = excerpt(text[at..].lines().next().unwrap_or_default());
                    return Err(at_line(
                        window.line_at(at),
                        format!("expected {wanted}, and found `{found}`; correct it"),
                    ));
                }
            };
            (at, self.last) = (at + length, next);
        }
        Ok((JsonObjects { text: text[..at].to_owned(), first_line: window.first_line, places }, at))
    }
}

impl JsonObjects {
    /// Each with the line on which it starts.
    pub fn iter(&self) -> impl Iterator<Item = (usize, &str)> {
        let (mut line, mut counted) = (self.first_line, 0);
        self.places.iter().map(move |place| {
            line += line_breaks(&self.text.as_bytes()[counted..place.start]);
            counted = place.start;
            (line, &self.text[place.clone()])
        })
    }

    /// Says how many it looked at.
    pub(super) fn sample(&self, shape: &mut Shape, most: usize) -> Result<usize> {
        for place in self.places.iter().take(most) {
            self.widen(shape, place)?;
            if *shape == Shape::Text {
                return Err(
                    self.blame(place, format!("there are over {MOST_MEMBERS} keys; write one object for each row"))
                );
            }
        }
        Ok(self.places.len().min(most))
    }

    pub(super) fn decode(&self, columns: &mut Columns) -> Result<()> {
        let mut shape = Shape::of_fields(columns.declared());
        // OpenX's SerDe has no keys that stand for positions.
        let syntax = JsonSyntax { is_openx: true, ..JsonSyntax::default() };
        for places in self.places.chunks(BATCH_ROWS) {
            for place in places {
                if let Some(path) = self.widen(&mut shape, place)? {
                    let cause =
                        format!("`${path}` is new, or has another type than in the sampled rows; {SAMPLING_ADVICE}");
                    return Err(self.blame(place, cause));
                }
            }
            let objects: Vec<_> = places.iter().map(|place| &self.text.as_bytes()[place.clone()]).collect();
            columns.add(json::columns(&objects, &syntax, &columns.wanted)?, objects.len())?;
        }
        Ok(())
    }

    fn widen(&self, shape: &mut Shape, place: &Range<usize>) -> Result<Option<String>> {
        shape.widen_by_json(&self.text[place.clone()], 0).map_err(|error| self.blame(place, error.message))
    }

    fn blame(&self, place: &Range<usize>, cause: String) -> Error {
        at_line(self.first_line + line_breaks(&self.text.as_bytes()[..place.start]), cause)
    }
}

fn is_at_end(cause: &serde_json::Error, text: &str) -> bool {
    let last_line = text.rsplit('\n').next().unwrap_or_default();
    cause.column() >= last_line.len() && cause.line() > text.matches('\n').count()
}

fn malformed(cause: &serde_json::Error, first_line: usize) -> Error {
    let message = cause.to_string();
    let message = message.split(" at line ").next().unwrap_or_default();
    at_line(first_line + cause.line() - 1, format!("it is not valid JSON: {message}; correct it"))
}
