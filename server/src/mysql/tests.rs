//! Expected bytes follow the MySQL client/server protocol manual.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::{
    ArrayRef, Date32Array, Int64Array, NullArray, RecordBatch, StringViewArray, Time64MicrosecondArray,
    TimestampMicrosecondArray,
};
use chrono::NaiveDate;
use futures::{FutureExt, StreamExt, stream};
use hydrofoil_conf::Error;
use hydrofoil_session::{Literal, Outcome, Rows};
use mysql_common::constants::{CapabilityFlags, MAX_PAYLOAD_LEN};
use tokio::io::AsyncWriteExt;

use super::connection::fail_on_panic;
use super::error::{Fault, Result};
use super::login::{Credentials, Method};
use super::packet::{Fields, PacketReader, PacketWriter};
use super::parameter::{LongData, Parameters};
use super::reply::Replies;
use super::row::{RowEncoder, RowFormat};

const PATIENCE: Duration = Duration::from_secs(60);

fn error_number<T>(result: Result<T>) -> Option<u16> {
    match result {
        Err(Fault::Refused(code, _)) => Some(code.number),
        _ => None,
    }
}

async fn framed(payload: &[u8]) -> Vec<u8> {
    let mut wire = Vec::new();
    let mut writer = PacketWriter::new(&mut wire, PATIENCE);
    writer.queue(|out| out.extend(payload));
    writer.flush().await.unwrap();
    wire
}

fn batch(columns: Vec<ArrayRef>) -> RecordBatch {
    RecordBatch::try_from_iter(columns.into_iter().map(|column| ("c", column))).unwrap()
}

fn first_row(columns: Vec<ArrayRef>, format: RowFormat) -> Vec<u8> {
    let mut row = Vec::new();
    RowEncoder::new(&batch(columns), format).unwrap().write(0, &mut row).unwrap();
    row
}

fn one_parameter(type_and_flags: [u8; 2], value: &[u8]) -> Result<Literal> {
    let packet = [&[0, 1][..], &type_and_flags, value].concat();
    Ok(Parameters::new(1).read(&mut Fields::new(&packet), LongData::new())?.remove(0))
}

fn number(text: &str) -> Literal {
    Literal::Number(text.to_owned())
}

#[tokio::test]
async fn a_payload_that_fills_its_chunk_ends_with_an_empty_one() {
    let payload = vec![7; MAX_PAYLOAD_LEN];
    let wire = framed(&payload).await;
    assert_eq!(wire[..4], [0xff, 0xff, 0xff, 0]);
    assert_eq!(wire[4 + MAX_PAYLOAD_LEN..], [0, 0, 0, 1]);
    let mut sequence = 0;
    assert!(PacketReader::new(&wire[..]).read(&mut sequence, usize::MAX).await.unwrap() == payload);
    assert_eq!(sequence, 2);
}

#[tokio::test]
async fn packets_that_arrive_together_are_read_one_by_one() {
    let (mut client, server) = tokio::io::duplex(64);
    client.write_all(&[2, 0, 0, 0, b'a', b'b', 1, 0, 0, 0, b'c', 9, 0]).await.unwrap();
    let mut reader = PacketReader::new(server);
    assert_eq!(reader.read(&mut 0, 16).await.unwrap(), b"ab");
    assert!(reader.closed().now_or_never().is_none());
    assert_eq!(reader.read(&mut 0, 16).await.unwrap(), b"c");
    drop(client);
    assert!(matches!(reader.read(&mut 0, 16).await, Err(Fault::Disconnected)));
}

#[tokio::test]
async fn an_oversized_packet_is_refused_with_the_number_that_the_client_awaits() {
    let mut sequence = 0;
    let header_only = [17, 0, 0, 0];
    assert_eq!(error_number(PacketReader::new(&header_only[..]).read(&mut sequence, 16).await), Some(1153));
    assert_eq!(sequence, 1);

    let (wire, mut sequence) = (framed(&vec![7; 2 * MAX_PAYLOAD_LEN + 5]).await, 0);
    assert_eq!(error_number(PacketReader::new(&wire[..]).read(&mut sequence, 1 << 24).await), Some(1153));
    assert_eq!(sequence, 3);
}

#[tokio::test]
async fn a_wrong_sequence_number_is_refused() {
    assert_eq!(error_number(PacketReader::new(&[1, 0, 0, 5, 0x0e][..]).read(&mut 0, 16).await), Some(1156));
}

#[tokio::test]
async fn a_client_that_stops_reading_is_dropped() {
    let (_client, server) = tokio::io::duplex(8);
    let mut writer = PacketWriter::new(server, Duration::from_millis(10));
    writer.queue(|out| out.extend([0; 64]));
    assert!(matches!(writer.flush().await, Err(Fault::Disconnected)));
}

#[test]
fn a_second_execution_reuses_the_types_of_the_first() {
    let mut parameters = Parameters::new(2);
    let mut read = |packet: &[u8]| parameters.read(&mut Fields::new(packet), LongData::new());
    assert_eq!(error_number(read(&[0, 0, 1, b'a', 5, 0, 0, 0])), Some(1835));
    assert_eq!(read(&[0, 1, 0xfd, 0, 3, 0, 1, b'a', 4, 0, 0, 0]).unwrap(), [Literal::Text("a".into()), number("4")]);
    assert_eq!(read(&[0, 0, 1, b'b', 5, 0, 0, 0]).unwrap(), [Literal::Text("b".into()), number("5")]);
    assert_eq!(read(&[0b01, 0, 6, 0, 0, 0]).unwrap(), [Literal::Null, number("6")]);
}

#[test]
fn long_data_stands_in_for_its_parameter() {
    let long_data = LongData::from([(0, b"streamed".to_vec())]);
    let arguments = Parameters::new(2).read(&mut Fields::new(&[0, 1, 0xfe, 0, 1, 0, 9]), long_data).unwrap();
    assert_eq!(arguments, [Literal::Text("streamed".into()), number("9")]);
}

#[test]
fn each_parameter_type_decodes_and_no_prefix_of_it_does() {
    let day = NaiveDate::from_ymd_opt(2010, 10, 17).unwrap();
    let cases: [([u8; 2], &[u8], Literal); 12] = [
        ([0x01, 0], &[0xff], number("-1")),
        ([0x01, 0x80], &[0xff], number("255")),
        ([0x02, 0], &[0, 0x80], number("-32768")),
        ([0x08, 0x80], &[0xff; 8], number("18446744073709551615")),
        ([0x04, 0], &[0, 0, 0xc0, 0x3f], Literal::Float(1.5)),
        ([0x05, 0], &[0x66, 0x66, 0x66, 0x66, 0x66, 0x66, 0x24, 0x40], Literal::Float(10.2)),
        ([0xf6, 0], b"\x05-1.50", number("-1.50")),
        ([0x0a, 0], &[4, 0xda, 7, 10, 17], Literal::Date(day)),
        (
            [0x0c, 0],
            &[11, 0xda, 7, 10, 17, 19, 27, 30, 1, 0, 0, 0],
            Literal::DateTime(day.and_hms_micro_opt(19, 27, 30, 1).unwrap()),
        ),
        ([0x0b, 0], &[8, 1, 1, 0, 0, 0, 19, 27, 30], Literal::Text("-43:27:30".into())),
        ([0xfc, 0], b"\x01a", Literal::Bytes(b"a".to_vec())),
        ([0xfe, 0], &[1, 0xff], Literal::Bytes(vec![0xff])),
    ];
    for (wire_type, value, expected) in cases {
        assert_eq!(one_parameter(wire_type, value).unwrap(), expected);
        for length in 0..value.len() {
            assert_eq!(error_number(one_parameter(wire_type, &value[..length])), Some(1835), "{expected:?}");
        }
    }
}

#[test]
fn impossible_parameters_are_errors() {
    assert_eq!(error_number(one_parameter([0x0a, 0], &[0])), Some(1210));
    assert_eq!(error_number(one_parameter([0x0a, 0], &[4, 0xda, 7, 2, 30])), Some(1210));
    assert_eq!(error_number(one_parameter([0xf6, 0], b"\x061 OR 1")), Some(1210));
    assert_eq!(error_number(one_parameter([0x63, 0], &[0])), Some(1235));
    assert_eq!(
        error_number(one_parameter([0xfe, 0], &[0xfe, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff])),
        Some(1835)
    );
}

#[test]
fn a_text_value_gets_the_shortest_length_prefix() {
    for (length, prefix) in [(0, &[0][..]), (250, &[250]), (251, &[0xfc, 251, 0]), (65_536, &[0xfd, 0, 0, 1])] {
        let value: String = ('a'..='z').cycle().take(length).collect();
        let columns: Vec<ArrayRef> = vec![Arc::new(NullArray::new(1)), Arc::new(StringViewArray::from(vec![&*value]))];
        assert_eq!(first_row(columns, RowFormat::Text), [&[0xfb], prefix, value.as_bytes()].concat());
    }
}

#[test]
fn the_seventh_null_of_a_binary_row_starts_a_second_byte() {
    let null: ArrayRef = Arc::new(NullArray::new(1));
    let mut columns = vec![null; 7];
    columns[1] = Arc::new(Int64Array::from(vec![1]));
    assert_eq!(first_row(columns, RowFormat::Binary), [0, 0b1111_0100, 0b1, 1, 0, 0, 0, 0, 0, 0, 0]);
}

#[test]
fn binary_dates_and_times_keep_their_microseconds() {
    let columns: Vec<ArrayRef> = vec![
        Arc::new(Date32Array::from(vec![14_899])),
        Arc::new(TimestampMicrosecondArray::from(vec![-1])),
        Arc::new(Time64MicrosecondArray::from(vec![-90_000_000_001])),
    ];
    let date = [4, 0xda, 7, 10, 17];
    let timestamp = [11, 0xb1, 7, 12, 31, 23, 59, 59, 0x3f, 0x42, 0x0f, 0];
    let time = [12, 1, 1, 0, 0, 0, 1, 0, 0, 1, 0, 0, 0];
    assert_eq!(first_row(columns, RowFormat::Binary), [&[0, 0][..], &date, &timestamp, &time].concat());
}

/// The first byte of each packet of a result with one row, and perhaps an error after it.
async fn packet_headers(capabilities: CapabilityFlags, failure: Option<Error>) -> Vec<u8> {
    let batch = batch(vec![Arc::new(Int64Array::from(vec![42]))]);
    let columns = batch.schema();
    let batches = stream::iter([Ok(batch)].into_iter().chain(failure.map(Err))).boxed();
    let mut wire = Vec::new();
    let mut replies = Replies::new(PacketWriter::new(&mut wire, PATIENCE));
    replies.capabilities = capabilities;
    let sent = replies.outcome(Outcome::Rows(Rows { columns, batches }), RowFormat::Text).await;
    sent.or_else(|fault| replies.error(fault)).unwrap();
    replies.packets.flush().await.unwrap();
    let (mut reader, mut sequence, mut headers) = (PacketReader::new(&wire[..]), 0, Vec::new());
    while let Ok(payload) = reader.read(&mut sequence, usize::MAX).await {
        headers.push(payload[0]);
    }
    headers
}

#[tokio::test]
async fn a_result_ends_as_the_client_negotiated_or_with_its_error() {
    let (classic, modern) = (CapabilityFlags::empty(), CapabilityFlags::CLIENT_DEPRECATE_EOF);
    assert_eq!(packet_headers(classic, None).await, [1, 3, 0xfe, 2, 0xfe]);
    assert_eq!(packet_headers(modern, None).await, [1, 3, 2, 0xfe]);
    assert_eq!(packet_headers(modern, Some(Error::external("the file is gone"))).await, [1, 3, 2, 0xff]);
}

#[tokio::test]
async fn a_panic_becomes_an_internal_error() {
    assert_eq!(error_number(fail_on_panic(async { panic!("on purpose") }).await), Some(1815));
}

#[test]
fn a_handshake_names_its_method_and_may_not_ask_for_compression() {
    let handshake =
        |flags: u32, method: &[u8]| [&flags.to_le_bytes()[..], &[0; 28], b"root\0\x01slake.\0", method].concat();
    let (usual, compression) = (0x0008_8208, 0x0020);

    let native = handshake(usual, b"mysql_native_password\0");
    let (credentials, _) = Credentials::from_handshake(&native).unwrap();
    assert_eq!((credentials.user, credentials.scramble, credentials.database), ("root", &b"s"[..], "lake."));
    assert_eq!(credentials.method, Some(Method::Native));
    assert_eq!(Credentials::from_handshake(&handshake(usual, b"sha256_password\0")).unwrap().0.method, None);

    for flags in [usual | compression, 0] {
        assert_eq!(error_number(Credentials::from_handshake(&handshake(flags, b"")[..32])), Some(1043));
    }
    for length in 0..=38 {
        assert_eq!(error_number(Credentials::from_handshake(&native[..length])), Some(1835), "{length}");
    }
}
