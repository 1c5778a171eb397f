//! A column's type, as a client expects it.

use hydrofoil_session::TrinoType::{self, *};
use serde_json::{Value, json};

use super::headers::Client;

const UNBOUNDED: u32 = i32::MAX as u32;

/// A type taken apart.
pub(super) struct Signature {
    /// Such as `decimal` or `timestamp with time zone`.
    base: String,
    numbers: Vec<u32>,
    /// An array's item, a map's key and value, or a row's fields, which may have names.
    children: Vec<(Option<String>, Signature)>,
}

impl Signature {
    pub fn new(of: &TrinoType, client: &Client) -> Self {
        let unnamed = |child: &TrinoType| (None, Self::new(child, client));
        let precision = |digits: &u8| client.knows_precision.then_some(u32::from(*digits)).into_iter().collect();
        let (base, numbers, children) = match of {
            Decimal(precision, scale) => ("decimal", vec![u32::from(*precision), u32::from(*scale)], vec![]),
            Varchar(length) => ("varchar", length.iter().copied().collect(), vec![]),
            Char(length) => ("char", vec![*length], vec![]),
            Time(digits) => ("time", precision(digits), vec![]),
            Timestamp(digits) => ("timestamp", precision(digits), vec![]),
            Zoned(digits, _) => ("timestamp with time zone", precision(digits), vec![]),
            Array(item) => ("array", vec![], vec![unnamed(item)]),
            Map(key, value) => ("map", vec![], vec![unnamed(key), unnamed(value)]),
            Row(fields) => {
                ("row", vec![], fields.iter().map(|(name, field)| (name.clone(), Self::new(field, client))).collect())
            }
            plain => return Self { base: plain.to_string(), numbers: vec![], children: vec![] },
        };
        Self { base: base.to_owned(), numbers, children }
    }

    pub fn child(&self, index: usize) -> Option<&Self> {
        self.children.get(index).map(|(_, child)| child)
    }

    /// The digits of a time's fraction.
    pub fn precision(&self) -> usize {
        self.numbers.first().map_or(3, |digits| 6.min(*digits as usize))
    }

    pub fn column(&self, name: &str, client: &Client) -> Value {
        json!({"name": name, "type": self.text(client), "typeSignature": self.to_json(client)})
    }

    fn text(&self, client: &Client) -> String {
        let child = |(name, child): &(Option<String>, Self)| match name {
            Some(name) if needs_quotes(name) => format!("\"{}\" {}", name.replace('"', "\"\""), child.text(client)),
            Some(name) => format!("{name} {}", child.text(client)),
            None => child.text(client),
        };
        let arguments: Vec<_> =
            self.numbers.iter().map(u32::to_string).chain(self.children.iter().map(child)).collect();
        let (first_word, rest) = self.base.split_at(self.base.find(' ').unwrap_or(self.base.len()));
        match arguments.is_empty() {
            true if first_word == "interval" && !client.is_presto => self.base.to_uppercase(),
            true => self.base.clone(),
            false => format!("{first_word}({}){rest}", arguments.join(if client.is_presto { "," } else { ", " })),
        }
    }

    fn to_json(&self, client: &Client) -> Value {
        let [long, plain, named] = match client.is_presto {
            true => ["LONG_LITERAL", "TYPE_SIGNATURE", "NAMED_TYPE_SIGNATURE"],
            false => ["LONG", "TYPE", "NAMED_TYPE"],
        };
        let numbers = if self.base == "varchar" && self.numbers.is_empty() { &[UNBOUNDED][..] } else { &self.numbers };
        let child = |(name, child): &(Option<String>, Self)| {
            if self.base != "row" {
                return json!({"kind": plain, "value": child.to_json(client)});
            }
            let signature = if client.is_presto { child.text(client).into() } else { child.to_json(client) };
            let mut field = json!({"typeSignature": signature});
            if let Some(name) = name {
                field["fieldName"] = json!({"name": name});
                if client.is_presto {
                    field["fieldName"]["delimited"] = needs_quotes(name).into();
                }
            }
            json!({"kind": named, "value": field})
        };
        let arguments = numbers.iter().map(|number| json!({"kind": long, "value": number}));
        let arguments: Vec<_> = arguments.chain(self.children.iter().map(child)).collect();
        let mut signature = json!({"rawType": self.base, "arguments": arguments});
        if client.is_presto {
            (signature["typeArguments"], signature["literalArguments"]) = (json!([]), json!([]));
        }
        signature
    }
}

fn needs_quotes(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_digit())
        || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}
