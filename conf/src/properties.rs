//! `PROPERTIES ("key" = "value")`, read so that no key is accepted and ignored.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::{Error, Result, did_you_mean};

pub type Properties = BTreeMap<String, String>;

/// Remembers which keys were asked for, so that [`finish`](Self::finish) can refuse the others.
pub struct PropertyReader<'a> {
    properties: &'a Properties,
    known: Vec<&'a str>,
}

impl<'a> PropertyReader<'a> {
    pub fn new(properties: &'a Properties) -> Self {
        Self { properties, known: Vec::new() }
    }

    pub fn text(&mut self, key: &'static str) -> Option<&'a str> {
        self.known.push(key);
        self.properties.get(key).map(String::as_str)
    }

    /// For keys that end in a name of the user's choice.
    pub fn with_prefix(&mut self, prefix: &str) -> Vec<(&'a str, &'a str)> {
        let matching = self.properties.iter().filter(|(key, _)| key.starts_with(prefix));
        let found: Vec<_> = matching.map(|(key, value)| (key.as_str(), value.as_str())).collect();
        self.known.extend(found.iter().map(|(key, _)| *key));
        found
    }

    pub fn required(&mut self, key: &'static str, example: &str) -> Result<&'a str> {
        self.text(key).ok_or_else(|| {
            let misspelt = self.properties.keys().find(|given| !did_you_mean(given, [key]).is_empty());
            let instead = misspelt.filter(|given| !self.known.contains(&given.as_str()));
            let instead = instead.map(|given| format!(" (found \"{given}\")")).unwrap_or_default();
            Error::invalid(format!("property \"{key}\" is missing{instead}; add \"{key}\" = \"{example}\""))
        })
    }

    /// `expected` describes the values that `parse` accepts. The value is echoed, so this is not for secrets.
    pub fn parsed<T>(
        &mut self,
        key: &'static str,
        expected: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let refuse = |value| Error::invalid(format!("property \"{key}\" is \"{value}\"; use {expected}"));
        self.text(key).map(|value| parse(value.trim()).ok_or_else(|| refuse(value))).transpose()
    }

    pub fn flag(&mut self, key: &'static str) -> Result<Option<bool>> {
        self.parsed(key, "true or false", parse_bool)
    }

    pub fn duration(&mut self, key: &'static str) -> Result<Option<Duration>> {
        self.parsed(key, "seconds, or a duration such as 500ms, 1s or 5m", parse_duration)
    }

    /// One of `choices`, in any letter case.
    pub fn choice(&mut self, key: &'static str, choices: &[&'static str]) -> Result<Option<&'static str>> {
        let expected = format!("one of {}", choices.join(", "));
        self.parsed(key, &expected, |value| choices.iter().copied().find(|choice| choice.eq_ignore_ascii_case(value)))
    }

    /// Those that have been asked for.
    pub fn read_so_far(&self) -> Properties {
        let given = self.known.iter().filter_map(|key| self.properties.get_key_value(*key));
        given.map(|(key, value)| (key.clone(), value.clone())).collect()
    }

    /// In place of `finish` for HTTP headers, most of which are not meant for their reader.
    pub fn refuse_misspelt(self) -> Result<()> {
        // HTTP's own names have hyphens.
        let may_be_ours = |key: &str| !key.contains('-') || self.known.contains(&key.replace('-', "_").as_str());
        let is_unknown = |key: &&String| !self.known.contains(&key.as_str()) && may_be_ours(key);
        let mut advised = self.properties.keys().filter(is_unknown).map(|key| (key, did_you_mean(key, &self.known)));
        match advised.find(|(_, advice)| !advice.is_empty()) {
            Some((key, advice)) => Err(Error::unsupported(format!("property \"{key}\" is not supported{advice}"))),
            None => Ok(()),
        }
    }

    pub fn finish(mut self) -> Result<()> {
        let Some(unknown) = self.properties.keys().find(|key| !self.known.contains(&key.as_str())) else {
            return Ok(());
        };
        let mut advice = did_you_mean(unknown, &self.known);
        if advice.is_empty() {
            self.known.sort_unstable();
            self.known.dedup();
            advice = format!("; remove it, or use one of {}", self.known.join(", "));
        }
        Err(Error::unsupported(format!("property \"{unknown}\" is not supported{advice}")))
    }
}

pub fn parse_bool(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "on" | "1" => Some(true),
        "false" | "off" | "0" => Some(false),
        _ => None,
    }
}

/// A bare number counts seconds.
pub fn parse_duration(text: &str) -> Option<Duration> {
    match text.parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    }
}
