//! However a file is cut into groups, each line is in exactly one.

use std::io::Write;
use std::ops::Range;

use async_trait::async_trait;
use bytes::Bytes;
use hydrofoil_cache::{FileKey, FileTag};
use hydrofoil_catalog::{FileAccess, TextCodec};
use hydrofoil_conf::Result;

use super::compressed::CompressedText;
use super::framing::{Source, lines, next_line};

#[derive(Debug)]
pub(super) struct InMemory(Bytes);

#[async_trait]
impl FileAccess for InMemory {
    async fn read(&self, _: &FileKey, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        Ok(ranges.iter().map(|range| self.0.slice(range.start as usize..range.end as usize)).collect())
    }

    async fn size(&self, _: &FileKey) -> Result<u64> {
        Ok(self.0.len() as u64)
    }
}

pub(super) fn file(bytes: &[u8]) -> (FileKey, InMemory) {
    let (size, tag) = (bytes.len() as u64, FileTag::ETag("1".into()));
    let key = FileKey { scope: "".into(), store: "file://".into(), path: "a".into(), size, tag };
    (key, InMemory(Bytes::copy_from_slice(bytes)))
}

fn owned_lines(text: &[u8]) -> impl Iterator<Item = String> {
    lines(text).map(|line| String::from_utf8_lossy(line).into_owned())
}

async fn read_plain(text: &str, header: usize, footer: usize, step: usize) -> Vec<String> {
    let (file, files) = file(text.as_bytes());
    let source = Source { file: &file, files: &files };
    let body = source.body(header, footer).await.unwrap();
    let mut found = Vec::new();
    for start in (0..file.size).step_by(step) {
        found.extend(owned_lines(&source.records(&body, start..start + step as u64, next_line).await.unwrap()));
    }
    found
}

async fn read_gzip(text: &str, header: usize, footer: usize, step: usize) -> Vec<String> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::none());
    encoder.write_all(text.as_bytes()).unwrap();
    let (file, files) = file(&encoder.finish().unwrap());
    let mut stream = CompressedText::new(Some(TextCodec::Gzip), header, footer, step).unwrap();
    let (mut found, mut number) = (Vec::new(), 0);
    while !stream.is_finished() {
        found.extend(owned_lines(&stream.group(Source { file: &file, files: &files }, number).await.unwrap()));
        number += 1;
    }
    found
}

async fn check(text: &str, steps: &[usize]) {
    let unix = text.replace("\r\n", "\n").replace('\r', "\n");
    let all: Vec<&str> = unix.lines().collect();
    for (header, footer) in [(0, 0), (1, 0), (0, 1), (2, 2)] {
        let expected = all.get(header..all.len().saturating_sub(footer)).unwrap_or_default();
        for &step in steps {
            assert!(read_plain(text, header, footer, step).await == expected, "{text:.9?} {header} {footer} {step}");
            assert!(read_gzip(text, header, footer, step).await == expected, "{text:.9?} {header} {footer} {step}");
        }
    }
}

#[tokio::test]
async fn every_short_text() {
    for length in 1..=5 {
        for number in 0..3usize.pow(length) {
            let text: String = (0..length).map(|place| ['a', '\r', '\n'][number / 3usize.pow(place) % 3]).collect();
            check(&text, &[1, 2, 3]).await;
        }
    }
}

#[tokio::test]
async fn lines_longer_than_a_group() {
    let text: String = (0..6).map(|line| format!("{}\r\n", line.to_string().repeat(100_000 + line))).collect();
    check(&text, &[30_000, 100_001]).await;
}
