//! Statements about the connection: USE, SET, KILL and transactions.

use datafusion::sql::sqlparser::tokenizer::Token;
use hydrofoil_conf::{Error, Result};

use super::Parser;
use crate::scanner::unquote_name;
use crate::{AssignedValue, Assignment, Statement, VariableScope};

const ACCESS_MODES: [&str; 2] = ["READ ONLY", "READ WRITE"];

/// Splits `@name`, `@@name` or `@@scope.name`.
pub fn variable(token: &str) -> Option<(VariableScope, String)> {
    let unquoted = |name: &str| if name.starts_with(['`', '\'', '"']) { unquote_name(name) } else { name.to_owned() };
    let Some(name) = token.strip_prefix("@@") else {
        return Some((VariableScope::User, unquoted(token.strip_prefix('@')?).to_lowercase()));
    };
    let name = unquoted(name).to_lowercase();
    Some(match name.split_once('.') {
        Some(("global", name)) => (VariableScope::Global, name.to_owned()),
        Some(("session" | "local", name)) => (VariableScope::Session, name.to_owned()),
        _ => (VariableScope::Session, name),
    })
}

impl Parser<'_> {
    pub(super) fn use_(&mut self) -> Result<Statement> {
        if let Token::SingleQuotedString(_) = self.peek() {
            return match self.string()?.split_once(' ') {
                Some((word, name)) if word.eq_ignore_ascii_case("CATALOG") => {
                    Ok(Statement::SetCatalog(name.trim().into()))
                }
                _ => Err(self.expected("USE database or USE 'CATALOG name'")),
            };
        }
        if self.sees_catalog_choice() {
            return self.choose_catalog();
        }
        self.name(2).map(Statement::Use)
    }

    fn sees_catalog_choice(&self) -> bool {
        self.sees("CATALOG")
            && matches!(self.inner.peek_nth_token_ref(1).token, Token::Word(_) | Token::SingleQuotedString(_))
    }

    fn choose_catalog(&mut self) -> Result<Statement> {
        self.expect("CATALOG")?;
        self.identifier_or_string().map(Statement::SetCatalog)
    }

    pub(super) fn set(&mut self) -> Result<Statement> {
        if self.sees_catalog_choice() {
            return self.choose_catalog();
        }
        if self.eat("PASSWORD") {
            let user = self.eat("FOR").then(|| self.user()).transpose()?.flatten();
            self.expect_token(Token::Eq)?;
            let password = if self.eat("PASSWORD") { self.in_brackets(Self::string) } else { self.string() }?;
            return Ok(Statement::SetPassword { user, password });
        }
        let has_no_sign =
            matches!(self.inner.peek_nth_token_ref(1).token, Token::Word(_) | Token::SingleQuotedString(_));
        if has_no_sign && self.eat("WAREHOUSE") {
            let (scope, value) = (VariableScope::Session, AssignedValue::Word(self.identifier_or_string()?));
            return Ok(Statement::Set(vec![Assignment { variable: "warehouse".into(), scope, value }]));
        }
        if ["ROLE", "DEFAULT ROLE", "PROPERTY"].iter().any(|kind| self.sees(kind)) {
            return Err(self.unsupported_object("SET"));
        }
        Ok(Statement::Set(self.comma_separated(Self::assignments)?.concat()))
    }

    pub(super) fn alter_user(&mut self) -> Result<Statement> {
        let user = self.user()?;
        self.expect("IDENTIFIED")?;
        if self.eat("WITH") {
            self.expect_any(&["mysql_native_password", "caching_sha2_password"])?;
        }
        self.expect("BY")?;
        Ok(Statement::SetPassword { user, password: self.string()? })
    }

    /// `None` for `CURRENT_USER`.
    fn user(&mut self) -> Result<Option<String>> {
        if self.eat("CURRENT_USER") {
            return self.empty_brackets().map(|()| None);
        }
        let name = self.identifier_or_string()?;
        if self.eat_variable().is_some_and(|(_, host)| host != "%") {
            return Err(Error::unsupported("a user for one host is not supported; leave the host out, or write '%'"));
        }
        Ok(Some(name))
    }

    /// They are optional.
    pub(super) fn empty_brackets(&mut self) -> Result<()> {
        if self.eat_token(Token::LParen) { self.expect_token(Token::RParen) } else { Ok(()) }
    }

    fn eat_variable(&mut self) -> Option<(VariableScope, String)> {
        let Token::Placeholder(token) = self.peek() else { return None };
        variable(token).inspect(|_| self.inner.advance_token())
    }

    fn assignments(&mut self) -> Result<Vec<Assignment>> {
        if self.eat_any(&["NAMES", "CHARACTER SET", "CHARSET"]).is_some() {
            let value = if self.eat("DEFAULT") {
                AssignedValue::Default
            } else {
                AssignedValue::Word(self.identifier_or_string()?)
            };
            let collation = self.eat("COLLATE").then(|| self.identifier_or_string()).transpose()?;
            let sets = ["character_set_client", "character_set_connection", "character_set_results"];
            let sets = sets.map(|variable| (variable, value.clone())).into_iter();
            let settings = sets.chain(collation.map(|name| ("collation_connection", AssignedValue::Word(name))));
            let scope = VariableScope::Session;
            return Ok(settings
                .map(|(variable, value)| Assignment { variable: variable.into(), scope, value })
                .collect());
        }
        let is_global = self.eat_any(&["GLOBAL", "SESSION", "LOCAL"]) == Some("GLOBAL");
        let scope = if is_global { VariableScope::Global } else { VariableScope::Session };
        if self.eat("TRANSACTION") {
            return self.comma_separated(|parser| parser.transaction_setting(scope));
        }
        let (scope, variable) = match self.eat_variable() {
            Some(variable) => variable,
            None => (scope, self.identifier()?),
        };
        if !self.eat_token(Token::Assignment) {
            self.expect_token(Token::Eq)?;
        }
        Ok(vec![Assignment { variable, scope, value: self.assigned_value()? }])
    }

    fn assigned_value(&mut self) -> Result<AssignedValue> {
        let is_alone = matches!(self.inner.peek_nth_token_ref(1).token, Token::Comma | Token::SemiColon | Token::EOF);
        let is_value =
            ["NULL", "TRUE", "FALSE", "CURRENT_DATE", "CURRENT_TIMESTAMP"].iter().any(|word| self.sees(word));
        if self.eat("DEFAULT") {
            Ok(AssignedValue::Default)
        } else if is_alone && !is_value && matches!(self.peek(), Token::Word(_)) {
            self.identifier().map(AssignedValue::Word)
        } else {
            self.expression_as_query().map(AssignedValue::Computed)
        }
    }

    fn transaction_setting(&mut self, scope: VariableScope) -> Result<Assignment> {
        let (variable, value) = if self.eat("ISOLATION LEVEL") {
            let level = self.expect_any(&["READ UNCOMMITTED", "READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"])?;
            ("transaction_isolation", level.replace(' ', "-"))
        } else {
            ("transaction_read_only", (self.expect_any(&ACCESS_MODES)? == "READ ONLY").to_string())
        };
        Ok(Assignment { variable: variable.into(), scope, value: AssignedValue::Word(value) })
    }

    pub(super) fn transaction_control(&mut self, verb: &str) -> Result<Statement> {
        self.eat("WORK");
        let is_read_only = self.eat_any(&ACCESS_MODES) == Some("READ ONLY");
        match self.eat_any(&["WITH CONSISTENT SNAPSHOT", "TO"]) {
            Some("TO") => Err(Error::unsupported("ROLLBACK TO is not supported; every statement commits by itself")),
            Some(clause) => {
                Err(Error::unsupported(format!("{clause} is not supported; each statement has its own snapshot")))
            }
            None => Ok(Statement::TransactionControl(match verb {
                "COMMIT" => crate::TransactionControl::Commit,
                "ROLLBACK" => crate::TransactionControl::Rollback,
                _ => crate::TransactionControl::Begin { is_read_only },
            })),
        }
    }

    pub(super) fn kill(&mut self) -> Result<Statement> {
        let query_only = self.eat_any(&["QUERY", "CONNECTION"]) == Some("QUERY");
        Ok(Statement::Kill { connection: self.number("a connection id, as SHOW PROCESSLIST gives")?, query_only })
    }
}
