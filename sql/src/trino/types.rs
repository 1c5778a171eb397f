//! Trino's types. Several share one Arrow type, so an expression carries its own beside that.

use std::cell::RefCell;
use std::fmt::{self, Display};
use std::iter::Peekable;
use std::str::FromStr;

use arrow::datatypes::{DataType, Field, TimeUnit};
use hydrofoil_conf::{Error, PADDED_COLUMN, Result};
use hydrofoil_functions::types::{DATETIME, MAX_PRECISION, TIME, child_type, decimal_shape, map_type};

use super::{Trino, refusal};
use crate::limits;
use crate::scanner::{Mode, Scanner, unquote_name};

#[derive(Debug, Clone, PartialEq)]
pub enum Type {
    Unknown,
    Boolean,
    Tinyint,
    Smallint,
    Integer,
    Bigint,
    Real,
    Double,
    Decimal(u8, u8),
    Varchar(Option<u32>),
    /// It is held with its padding.
    Char(u32),
    Varbinary,
    Date,
    /// With its digits after the second.
    Time(u8),
    Timestamp(u8),
    /// An instant. All the values of an expression have one zone, or else this one is empty and cannot be asked for.
    Zoned(u8, String),
    /// In milliseconds.
    DayInterval,
    MonthInterval,
    Json,
    Uuid,
    Sketch,
    Array(Box<Type>),
    Map(Box<Type>, Box<Type>),
    Row(Vec<(Option<String>, Type)>),
}

use Type::*;

pub const VARCHAR: Type = Varchar(None);
pub const LONGEST_CHAR: u32 = 65_536;

const PLAIN: [(&str, Type); 16] = [
    ("unknown", Unknown),
    ("boolean", Boolean),
    ("tinyint", Tinyint),
    ("smallint", Smallint),
    ("integer", Integer),
    ("int", Integer),
    ("bigint", Bigint),
    ("real", Real),
    ("double", Double),
    ("varbinary", Varbinary),
    ("date", Date),
    ("interval day to second", DayInterval),
    ("interval year to month", MonthInterval),
    ("json", Json),
    ("uuid", Uuid),
    ("HyperLogLog", Sketch),
];

impl Type {
    pub fn of_column(column: &Field) -> Self {
        let own = Self::of(column.data_type());
        let Some(lengths) = column.metadata().get(PADDED_COLUMN) else { return own };
        let lengths = RefCell::new(lengths.split(','));
        own.with_leaves(&|leaf| {
            lengths.borrow_mut().next().and_then(|text| text.parse().ok()).map_or(leaf.clone(), Char)
        })
    }

    /// Of a value that has no other declared.
    pub fn of(data_type: &DataType) -> Self {
        let child = |parent: &DataType, index| Self::of(&child_type(parent, index));
        match data_type {
            DataType::Null => Unknown,
            DataType::Boolean => Boolean,
            DataType::Int8 => Tinyint,
            DataType::Int16 => Smallint,
            DataType::Int32 => Integer,
            DataType::Float32 => Real,
            DataType::Float64 => Double,
            DataType::Decimal128(precision, scale) => Decimal(*precision, *scale as u8),
            DataType::Date32 => Date,
            DataType::Time64(_) => Time(6),
            // A column with any other zone is Hive's, whose timestamps have none.
            DataType::Timestamp(_, Some(zone)) if **zone == *"UTC" => Zoned(6, zone.to_string()),
            DataType::Timestamp(..) => Timestamp(6),
            DataType::List(_) => Self::array(child(data_type, 0)),
            DataType::Map(entries, _) => Self::map(child(entries.data_type(), 0), child(entries.data_type(), 1)),
            DataType::Struct(fields) => {
                Row(fields.iter().map(|field| (Some(field.name().clone()), Self::of(field.data_type()))).collect())
            }
            other if other.is_integer() => Bigint,
            other if other.is_string() => VARCHAR,
            _ => Varbinary,
        }
    }

    pub(crate) fn array(item: Self) -> Self {
        Array(item.into())
    }

    pub(crate) fn map(key: Self, value: Self) -> Self {
        Map(key.into(), value.into())
    }

    pub(crate) fn row(fields: impl IntoIterator<Item = Self>) -> Self {
        Row(fields.into_iter().map(|field| (None, field)).collect())
    }

    /// Trino stores no length above this one, which it takes for none.
    pub(crate) fn varchar(length: Option<u64>) -> Self {
        Varchar(length.filter(|length| *length < i32::MAX as u64).map(|length| length as u32))
    }

    /// Of an array, or a map's entry.
    pub(crate) fn item(&self) -> Self {
        match self {
            Array(item) => *item.clone(),
            Map(key, value) => Self::row([*key.clone(), *value.clone()]),
            _ => Unknown,
        }
    }

    pub(crate) fn length(&self) -> Option<u64> {
        match self {
            Varchar(length) => length.map(u64::from),
            Char(length) => Some(u64::from(*length)),
            _ => None,
        }
    }

    pub(crate) fn digits(&self) -> u8 {
        if let Time(digits) | Timestamp(digits) | Zoned(digits, _) = self { *digits } else { 0 }
    }

    /// Of a timestamp, with or without a zone.
    pub(crate) fn with_digits(&self, digits: u8) -> Self {
        if let Zoned(_, zone) = self { Zoned(digits, zone.clone()) } else { Timestamp(digits) }
    }

    pub(crate) fn is_integer(&self) -> bool {
        matches!(self, Tinyint | Smallint | Integer | Bigint)
    }

    pub(crate) fn is_float(&self) -> bool {
        matches!(self, Real | Double)
    }

    pub(crate) fn is_number(&self) -> bool {
        self.is_float() || self.shape().is_some()
    }

    pub(crate) fn is_moment(&self) -> bool {
        matches!(self, Date | Timestamp(_) | Zoned(..))
    }

    /// The precision and scale of an exact number.
    pub(crate) fn shape(&self) -> Option<(u8, u8)> {
        (self.is_integer() || matches!(self, Decimal(..))).then(|| decimal_shape(&self.arrow())).flatten()
    }

    /// Whether it, or any type inside it, passes the test.
    pub(crate) fn has(&self, test: fn(&Self) -> bool) -> bool {
        match self {
            Array(_) | Map(..) => test(self) || self.item().has(test),
            Row(fields) => test(self) || fields.iter().any(|(_, field)| field.has(test)),
            _ => test(self),
        }
    }

    /// With each type in it that is not nested replaced.
    pub(crate) fn with_leaves(&self, change: &impl Fn(&Self) -> Self) -> Self {
        match self {
            Array(item) => Self::array(item.with_leaves(change)),
            Map(key, value) => Self::map(key.with_leaves(change), value.with_leaves(change)),
            Row(fields) => Row(fields.iter().map(|(name, field)| (name.clone(), field.with_leaves(change))).collect()),
            leaf => change(leaf),
        }
    }

    /// How its values are held inside a plan.
    pub(crate) fn arrow(&self) -> DataType {
        self.to_arrow(false)
    }

    /// In a result, an instant has its zone.
    pub(crate) fn to_arrow(&self, is_result: bool) -> DataType {
        match self {
            Unknown => DataType::Null,
            Boolean => DataType::Boolean,
            Tinyint => DataType::Int8,
            Smallint => DataType::Int16,
            Integer => DataType::Int32,
            Bigint | DayInterval | MonthInterval => DataType::Int64,
            Real => DataType::Float32,
            Double => DataType::Float64,
            Decimal(precision, scale) => DataType::Decimal128(*precision, *scale as i8),
            Varchar(_) | Char(_) | Json | Uuid => DataType::Utf8View,
            Varbinary | Sketch => DataType::BinaryView,
            Date => DataType::Date32,
            Time(_) => TIME,
            Zoned(_, zone) if is_result => DataType::Timestamp(TimeUnit::Microsecond, Some(zone.as_str().into())),
            Timestamp(_) | Zoned(..) => DATETIME,
            Array(item) => DataType::new_list(item.to_arrow(is_result), true),
            Map(key, value) => map_type(key.to_arrow(is_result), value.to_arrow(is_result)),
            Row(fields) => {
                let field = |(index, (name, field)): (usize, &(Option<String>, Self))| {
                    Field::new(name.clone().unwrap_or(format!("field{index}")), field.to_arrow(is_result), true)
                };
                DataType::Struct(fields.iter().enumerate().map(field).collect())
            }
        }
    }
}

impl Trino<'_> {
    /// The narrowest type that both become without a cast.
    pub fn common_type(self, left: &Type, right: &Type) -> Option<Type> {
        let digits = left.digits().max(right.digits());
        Some(match (left, right) {
            _ if left == right => left.clone(),
            (Unknown, other) | (other, Unknown) => other.clone(),
            (Double, other) | (other, Double) if other.is_number() => Double,
            (Real, other) | (other, Real) if other.is_number() => Real,
            _ if left.is_number() && right.is_number() => {
                let ((p, s), (q, t)) = (left.shape()?, right.shape()?);
                match left.is_integer() && right.is_integer() {
                    true => if p > q { left } else { right }.clone(),
                    false => Decimal(((p - s).max(q - t) + s.max(t)).min(MAX_PRECISION), s.max(t)),
                }
            }
            (Varchar(first), Varchar(second)) => Varchar(first.zip(*second).map(|(first, second)| first.max(second))),
            (Char(_), Char(_) | Varchar(_)) | (Varchar(_), Char(_)) => {
                let longest = left.length().zip(right.length()).map_or(u64::MAX, |(first, second)| first.max(second));
                Char(longest.min(LONGEST_CHAR.into()) as u32)
            }
            (Time(_), Time(_)) => Time(digits),
            (Zoned(_, zone), other) | (other, Zoned(_, zone)) if other.is_moment() => {
                let others = if let Zoned(_, others) = other { others } else { self.zone };
                Zoned(digits, if zone == others { zone.clone() } else { String::new() })
            }
            _ if left.is_moment() && right.is_moment() => Timestamp(digits),
            (Array(first), Array(second)) => Type::array(self.common_type(first, second)?),
            (Map(key, value), Map(other_key, other_value)) => {
                Type::map(self.common_type(key, other_key)?, self.common_type(value, other_value)?)
            }
            (Row(first), Row(second)) if first.len() == second.len() => {
                let fields = first.iter().zip(second).map(|((name, first), (other_name, second))| {
                    Some((name.clone().filter(|_| name == other_name), self.common_type(first, second)?))
                });
                Row(fields.collect::<Option<_>>()?)
            }
            _ => return None,
        })
    }

    pub fn common_type_of(self, types: impl IntoIterator<Item = Type>) -> Result<Type> {
        types.into_iter().try_fold(Unknown, |common, next| {
            self.common_type(&common, &next)
                .ok_or_else(|| Error::invalid(format!("{common} and {next} have no common type; cast one of them")))
        })
    }
}

impl Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Decimal(precision, scale) => write!(f, "decimal({precision},{scale})"),
            Varchar(None) => write!(f, "varchar"),
            Varchar(Some(length)) => write!(f, "varchar({length})"),
            Char(length) => write!(f, "char({length})"),
            Time(digits) => write!(f, "time({digits})"),
            Timestamp(digits) => write!(f, "timestamp({digits})"),
            Zoned(digits, _) => write!(f, "timestamp({digits}) with time zone"),
            Array(item) => write!(f, "array({item})"),
            Map(key, value) => write!(f, "map({key}, {value})"),
            Row(fields) => {
                let is_word = |name: &str| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
                let fields = fields.iter().map(|(name, field)| match name {
                    Some(name) if is_word(name) => format!("{name} {field}"),
                    Some(name) => format!("\"{}\" {field}", name.replace('"', "\"\"")),
                    None => field.to_string(),
                });
                write!(f, "row({})", fields.collect::<Vec<_>>().join(", "))
            }
            plain => f.write_str(PLAIN.iter().find(|known| known.1 == *plain).map_or("", |known| known.0)),
        }
    }
}

impl FromStr for Type {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let words: Vec<_> = Scanner::new(text, Mode::TRINO).map(|lexeme| lexeme.text(text)).collect();
        let mut reader = Reader { words: words.iter().copied().peekable(), depth: 0 };
        reader.read().filter(|_| reader.words.peek().is_none()).ok_or_else(|| refusal(format_args!("the type {text}")))
    }
}

struct Reader<I: Iterator> {
    words: Peekable<I>,
    depth: usize,
}

impl<'a, I: Iterator<Item = &'a str> + Clone> Reader<I> {
    fn eat(&mut self, phrase: &str) -> bool {
        let mut ahead = self.words.clone();
        let is_next =
            phrase.split(' ').all(|wanted| ahead.next().is_some_and(|word| word.eq_ignore_ascii_case(wanted)));
        if is_next {
            self.words = ahead;
        }
        is_next
    }

    /// Empty if no bracket opens.
    fn list<T>(&mut self, item: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let Some((_, close)) = [("(", ")"), ("<", ">")].into_iter().find(|(open, _)| self.eat(open)) else {
            return Some(Vec::new());
        };
        self.depth += 1;
        limits::BRACKETS.check(self.depth).ok()?;
        let mut items = vec![item(self)?];
        while self.eat(",") {
            items.push(item(self)?);
        }
        self.depth -= 1;
        self.eat(close).then_some(items)
    }

    fn read(&mut self) -> Option<Type> {
        if let Some((_, plain)) =
            [("double precision", Double)].into_iter().chain(PLAIN).find(|known| self.eat(known.0))
        {
            return Some(plain);
        }
        let name = self.words.next()?.to_lowercase();
        if name == "row" {
            return Some(Row(self.list(Self::field)?)).filter(|row| *row != Row(Vec::new()));
        }
        if name == "array" || name == "map" {
            return match (name.as_str(), &self.list(Self::read)?[..]) {
                ("array", [item]) => Some(Type::array(item.clone())),
                ("map", [key, value]) => Some(Type::map(key.clone(), value.clone())),
                _ => None,
            };
        }
        let numbers = self.list(|reader| reader.words.next()?.parse::<u32>().ok())?;
        let digits = numbers.first().map_or(3, |digits| *digits as u8);
        self.eat("without time zone");
        Some(match (name.as_str(), &numbers[..]) {
            ("varchar", [] | [_]) => Type::varchar(numbers.first().map(|length| u64::from(*length))),
            ("char", []) => Char(1),
            ("char", [length @ ..=LONGEST_CHAR]) => Char(*length),
            ("decimal", []) => Decimal(MAX_PRECISION, 0),
            ("decimal", [precision @ 1..=38]) => Decimal(*precision as u8, 0),
            ("decimal", [precision @ 1..=38, scale]) if scale <= precision => Decimal(*precision as u8, *scale as u8),
            ("time", [] | [0..=6]) => Time(digits),
            ("timestamp", [] | [0..=6]) if self.eat("with time zone") => Zoned(digits, String::new()),
            ("timestamp", [] | [0..=6]) => Timestamp(digits),
            _ => return None,
        })
    }

    fn field(&mut self) -> Option<(Option<String>, Type)> {
        let mut ahead = self.words.clone().map(str::to_lowercase);
        let (first, second) = (ahead.next()?, ahead.next()?);
        let continues_type = matches!(second.as_str(), "," | ")" | "(" | "<" | "with" | "without" | "precision")
            || first == "interval" && matches!(second.as_str(), "day" | "year");
        let name = if continues_type { None } else { self.words.next() };
        Some((name.map(|name| if name.starts_with('"') { unquote_name(name) } else { name.to_owned() }), self.read()?))
    }
}
