//! Thrift's strict binary protocol, on generic values.

use std::io;

use futures::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncReadExt};

pub const CALL: u32 = 0x8001_0001;
pub const REPLY: u32 = 0x8001_0002;
pub const EXCEPTION: u32 = 0x8001_0003;

const STOP: u8 = 0;
const BOOL: u8 = 2;
const BYTE: u8 = 3;
const DOUBLE: u8 = 4;
const I16: u8 = 6;
const I32: u8 = 8;
const I64: u8 = 10;
const STRING: u8 = 11;
const STRUCT: u8 = 12;
const MAP: u8 = 13;
const SET: u8 = 14;
const LIST: u8 = 15;

pub const LARGEST_MESSAGE_BYTES: usize = 256 << 20;
const DEEPEST_NESTING: usize = 32;

pub enum Argument<'a> {
    I16(i16),
    I32s(&'a [i32]),
    Text(&'a str),
    Texts(&'a [&'a str]),
    /// Fields are numbered from 1.
    Struct(&'a [Argument<'a>]),
}

/// Accessors treat a value of another type as an empty one, as Thrift treats a field that it does not know.
#[derive(Debug, PartialEq)]
pub enum Value {
    /// A missing field, or a number or boolean: no call that we make needs one.
    Nothing,
    Bytes(Vec<u8>),
    List(Vec<Value>),
    Map(Vec<(Value, Value)>),
    Struct(Vec<(i16, Value)>),
}

#[derive(Debug)]
pub struct Message {
    pub kind: u32,
    pub method: Value,
    pub body: Value,
}

pub fn encode_call(method: &str, arguments: &[Argument]) -> Vec<u8> {
    let mut bytes = CALL.to_be_bytes().to_vec();
    Argument::Text(method).write(&mut bytes);
    // The sequence number: a connection carries one call at a time.
    bytes.extend(0i32.to_be_bytes());
    Argument::Struct(arguments).write(&mut bytes);
    bytes
}

pub async fn read_message(input: &mut (impl AsyncRead + Unpin + Send)) -> io::Result<Message> {
    let kind = input.read_u32().await?;
    if !matches!(kind, CALL | REPLY | EXCEPTION) {
        return Err(malformed("is not in Thrift's unframed binary protocol"));
    }
    let mut reader = Reader { input, budget_bytes: LARGEST_MESSAGE_BYTES };
    let method = reader.value(STRING, 0).await?;
    reader.value(I32, 0).await?;
    Ok(Message { kind, method, body: reader.value(STRUCT, 0).await? })
}

impl Argument<'_> {
    fn write(&self, bytes: &mut Vec<u8>) {
        match self {
            Self::I16(value) => bytes.extend(value.to_be_bytes()),
            Self::I32s(values) => {
                bytes.push(I32);
                bytes.extend((values.len() as u32).to_be_bytes());
                bytes.extend(values.iter().flat_map(|value| value.to_be_bytes()));
            }
            Self::Text(text) => {
                bytes.extend((text.len() as u32).to_be_bytes());
                bytes.extend(text.as_bytes());
            }
            Self::Texts(texts) => {
                bytes.push(STRING);
                bytes.extend((texts.len() as u32).to_be_bytes());
                texts.iter().for_each(|text| Argument::Text(text).write(bytes));
            }
            Self::Struct(fields) => {
                for (id, field) in (1i16..).zip(*fields) {
                    bytes.push(match field {
                        Self::I16(_) => I16,
                        Self::Text(_) => STRING,
                        Self::I32s(_) | Self::Texts(_) => LIST,
                        Self::Struct(_) => STRUCT,
                    });
                    bytes.extend(id.to_be_bytes());
                    field.write(bytes);
                }
                bytes.push(STOP);
            }
        }
    }
}

impl Value {
    pub fn field(&self, id: i16) -> &Self {
        let Self::Struct(fields) = self else { return &Self::Nothing };
        fields.iter().find(|(found, _)| *found == id).map_or(&Self::Nothing, |(_, value)| value)
    }

    pub fn entry(&self, key: &str) -> &Self {
        let Self::Map(entries) = self else { return &Self::Nothing };
        entries.iter().find(|(found, _)| found.text() == key).map_or(&Self::Nothing, |(_, value)| value)
    }

    pub fn items(&self) -> &[Self] {
        if let Self::List(items) = self { items } else { &[] }
    }

    pub fn text(&self) -> &str {
        if let Self::Bytes(bytes) = self { str::from_utf8(bytes).unwrap_or_default() } else { "" }
    }

    pub fn texts(&self) -> Vec<String> {
        self.items().iter().map(|item| item.text().to_owned()).collect()
    }
}

struct Reader<'a, R> {
    input: &'a mut R,
    budget_bytes: usize,
}

impl<R: AsyncRead + Unpin + Send> Reader<'_, R> {
    fn value(&mut self, tag: u8, depth: usize) -> BoxFuture<'_, io::Result<Value>> {
        Box::pin(async move {
            if depth > DEEPEST_NESTING {
                return Err(malformed("is nested too deeply"));
            }
            self.spend(size_of::<Value>())?;
            Ok(match tag {
                BOOL | BYTE => self.skip(1).await?,
                I16 => self.skip(2).await?,
                I32 => self.skip(4).await?,
                I64 | DOUBLE => self.skip(8).await?,
                STRING => {
                    let length = self.input.read_u32().await? as usize;
                    self.spend(length)?;
                    let mut bytes = vec![0; length];
                    self.input.read_exact(&mut bytes).await?;
                    Value::Bytes(bytes)
                }
                LIST | SET => {
                    let item_tag = self.input.read_u8().await?;
                    let mut items = Vec::new();
                    for _ in 0..self.input.read_u32().await? {
                        items.push(self.value(item_tag, depth + 1).await?);
                    }
                    Value::List(items)
                }
                MAP => {
                    let (key_tag, value_tag) = (self.input.read_u8().await?, self.input.read_u8().await?);
                    let mut entries = Vec::new();
                    for _ in 0..self.input.read_u32().await? {
                        entries.push((self.value(key_tag, depth + 1).await?, self.value(value_tag, depth + 1).await?));
                    }
                    Value::Map(entries)
                }
                STRUCT => {
                    let mut fields = Vec::new();
                    while let field_tag @ 1.. = self.input.read_u8().await? {
                        fields.push((self.input.read_i16().await?, self.value(field_tag, depth + 1).await?));
                    }
                    Value::Struct(fields)
                }
                _ => return Err(malformed("holds an unknown type")),
            })
        })
    }

    async fn skip(&mut self, length: usize) -> io::Result<Value> {
        self.input.read_exact(&mut [0; 8][..length]).await?;
        Ok(Value::Nothing)
    }

    fn spend(&mut self, bytes: usize) -> io::Result<()> {
        self.budget_bytes = self.budget_bytes.checked_sub(bytes).ok_or_else(|| malformed("is larger than 256 MiB"))?;
        Ok(())
    }
}

pub fn malformed(problem: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the reply {problem}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEADER: &[u8] = b"\x80\x01\x00\x02\0\0\0\x01f\0\0\0\0";

    async fn read(body: &[u8]) -> io::Result<Value> {
        Ok(read_message(&mut [HEADER, body].concat().as_slice()).await?.body)
    }

    #[test]
    fn a_call_is_encoded_as_the_specification_says() {
        let bytes = encode_call("f", &[Argument::Texts(&["ab"]), Argument::I16(-1)]);
        assert_eq!(
            bytes,
            b"\x80\x01\x00\x01\0\0\0\x01f\0\0\0\0\x0f\0\x01\x0b\0\0\0\x01\0\0\0\x02ab\x06\0\x02\xff\xff\0"
        );
    }

    #[tokio::test]
    async fn fields_are_found_past_ones_that_are_skipped() {
        let value =
            read(b"\x0a\0\x01\0\0\0\0\0\0\0\x07\x02\0\x02\x01\x0d\0\x09\x0b\x0b\0\0\0\x01\0\0\0\x01k\0\0\0\x01v\0")
                .await;
        assert_eq!(value.unwrap().field(9).entry("k").text(), "v");
    }

    #[tokio::test]
    async fn malformed_replies_are_errors() {
        assert!(read(b"\x0b\0\x01\x7f\xff\xff\xff").await.unwrap_err().to_string().contains("larger"));
        assert!(read(&b"\x0c\0\x01".repeat(100)).await.unwrap_err().to_string().contains("nested"));
        assert!(read(b"\x0f\0\x01\0\xff\xff\xff\xff").await.unwrap_err().to_string().contains("unknown type"));
        assert_eq!(read(b"\x0b\0\x01\0\0\0\x05ab").await.unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
        assert!(read_message(&mut &b"HTTP/1.1 400"[..]).await.unwrap_err().to_string().contains("binary protocol"));
    }
}
