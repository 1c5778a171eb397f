//! Hadoop's configuration files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use hydrofoil_conf::{Error, Result};
use roxmltree::{Document, Node, ParsingOptions};

const SITE_FILES: [&str; 2] = ["core-site.xml", "hdfs-site.xml"];
/// Also ends a loop of includes.
const MOST_FILES: usize = 64;
/// Hadoop's own limit.
const MOST_SUBSTITUTIONS: usize = 20;

#[derive(Default)]
pub struct Configuration {
    values: BTreeMap<String, String>,
    finals: BTreeSet<String>,
    files_read: usize,
}

impl Configuration {
    /// Adds a file, or the site files of a folder. Later values win, unless the earlier one is final.
    pub fn add(&mut self, path: &Path) -> Result<()> {
        if !path.is_dir() {
            return self.add_file(path);
        }
        let files: Vec<_> = SITE_FILES.iter().map(|name| path.join(name)).filter(|file| file.exists()).collect();
        if files.is_empty() {
            return Err(unreadable(path, &"it holds neither core-site.xml nor hdfs-site.xml"));
        }
        files.iter().try_for_each(|file| self.add_file(file))
    }

    pub fn set(&mut self, key: &str, value: &str) {
        self.values.insert(key.to_owned(), value.trim().to_owned());
    }

    /// The values that are not empty, with `${key}` and `${env.NAME}` replaced.
    pub fn resolved(&self, is_wanted: impl Fn(&str) -> bool) -> BTreeMap<String, String> {
        let wanted = self.values.iter().filter(|(key, value)| is_wanted(key) && !value.is_empty());
        wanted.map(|(key, value)| (key.clone(), self.expand(value))).collect()
    }

    fn expand(&self, value: &str) -> String {
        let substitute = |text: &String| {
            let (before, rest) = text.split_once("${")?;
            let (name, after) = rest.split_once('}')?;
            let found = match name.strip_prefix("env.") {
                Some(variable) => std::env::var(variable).ok()?,
                None => self.values.get(name)?.clone(),
            };
            Some([before, &found, after].concat())
        };
        std::iter::successors(Some(value.to_owned()), substitute)
            .take(1 + MOST_SUBSTITUTIONS)
            .last()
            .unwrap_or_default()
    }

    fn add_file(&mut self, file: &Path) -> Result<()> {
        self.files_read += 1;
        if self.files_read > MOST_FILES {
            return Err(unreadable(file, &format_args!("more than {MOST_FILES} files are named or included")));
        }
        if !file.is_file() {
            return Err(unreadable(file, &"there is no such file"));
        }
        let text = std::fs::read_to_string(file).map_err(|error| unreadable(file, &error))?;
        let document = Document::parse_with_options(&text, ParsingOptions { allow_dtd: true, ..Default::default() });
        let document = document.map_err(|error| unreadable(file, &error))?;
        if !document.root_element().has_tag_name("configuration") {
            return Err(unreadable(file, &"its root element is not <configuration>"));
        }
        self.add_children(file, document.root_element())
    }

    fn add_children(&mut self, file: &Path, parent: Node) -> Result<()> {
        for node in parent.children() {
            let child = |name: &str| node.children().find(|child| child.tag_name().name() == name);
            let field = |name: &str| child(name).and_then(|child| child.text()).or(node.attribute(name)).map(str::trim);
            match (node.tag_name().name(), field("name"), field("value")) {
                ("property", Some(key), Some(value)) if !self.finals.contains(key) => {
                    self.set(key, value);
                    if field("final") == Some("true") {
                        self.finals.insert(key.to_owned());
                    }
                }
                ("include", ..) => {
                    let included = file.parent().unwrap_or(file).join(node.attribute("href").unwrap_or_default());
                    match child("fallback") {
                        Some(fallback) if !included.exists() => self.add_children(file, fallback)?,
                        _ => self.add_file(&included)?,
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }
}

fn unreadable(path: &Path, cause: &dyn std::fmt::Display) -> Error {
    Error::invalid(format!(
        "cannot read the Hadoop configuration {}: {cause}; check it, and \"hadoop.config.resources\" or HADOOP_CONF_DIR",
        path.display()
    ))
}
