//! What sqlparser must know to read StarRocks' queries.

use std::any::TypeId;
use std::cell::Cell;

use datafusion::sql::sqlparser::ast::Expr;
use datafusion::sql::sqlparser::dialect::{Dialect, MySqlDialect, Precedence};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::Token;
use hydrofoil_conf::Error;

use super::tokens::{DIV, keyword};
use crate::limits;

#[derive(Debug)]
pub struct Grammar {
    operators: Cell<usize>,
    /// sqlparser backtracks, which can take exponential time on nested mistakes.
    attempts_left: Cell<usize>,
}

impl Grammar {
    pub fn new(token_count: usize) -> Self {
        Self { operators: Cell::new(0), attempts_left: Cell::new(10_000 + 4 * token_count) }
    }

    /// Why parsing was cut short.
    pub fn exceeded_limit(&self) -> Error {
        match limits::OPERATORS.check(self.operators.get()) {
            Err(error) => error,
            Ok(()) if self.attempts_left.get() > 0 => limits::NESTING.exceeded(),
            Ok(()) => Error::new(hydrofoil_conf::ErrorKind::Syntax, "syntax error in a deeply nested expression"),
        }
    }
}

macro_rules! enable {
    ($($feature:ident),* $(,)?) => { $(fn $feature(&self) -> bool { true })* };
}

impl Dialect for Grammar {
    /// A few rules, such as `SEPARATOR`, are keyed on the dialect's type.
    fn dialect(&self) -> TypeId {
        TypeId::of::<MySqlDialect>()
    }

    fn is_identifier_start(&self, character: char) -> bool {
        MySqlDialect {}.is_identifier_start(character)
    }

    fn is_identifier_part(&self, character: char) -> bool {
        MySqlDialect {}.is_identifier_part(character)
    }

    enable!(
        require_interval_qualifier,
        support_map_literal_syntax,
        supports_bang_not_operator,
        supports_comma_separated_trim,
        supports_cross_join_constraint,
        supports_filter_during_aggregation,
        supports_group_by_expr,
        supports_group_by_with_modifier,
        supports_limit_comma,
        supports_parens_around_table_factor,
        supports_select_wildcard_except,
        supports_select_wildcard_exclude,
        supports_table_versioning,
        supports_window_function_null_treatment_arg,
    );

    fn is_reserved_for_identifier(&self, word: Keyword) -> bool {
        use Keyword::*;
        matches!(word, CASE | CAST | CONVERT | EXISTS | INTERVAL | NOT | TRIM)
    }

    /// `FROM t PROPERTIES ("key" = ...)` ends a query, where sqlparser would see an alias and its columns.
    fn is_table_factor_alias(&self, explicit: bool, word: &Keyword, parser: &mut Parser) -> bool {
        let opens_properties = parser.get_current_token().to_string().eq_ignore_ascii_case("PROPERTIES")
            && parser.peek_token_ref().token == Token::LParen
            && parser.peek_nth_token_ref(2).token == Token::Eq;
        explicit || (!opens_properties && self.is_table_alias(word, parser))
    }

    fn parse_prefix(&self, parser: &mut Parser) -> Option<Result<Expr, ParserError>> {
        use Keyword::*;
        let Some(left) = self.attempts_left.get().checked_sub(1) else {
            return Some(Err(ParserError::RecursionLimitExceeded));
        };
        self.attempts_left.set(left);
        let next = parser.peek_token_ref();
        let starts_clause = matches!(keyword(next), SELECT | FROM | WHERE | GROUP | HAVING | ORDER | LIMIT | UNION);
        let continues = matches!(keyword(next), AND | OR | AS | ON | JOIN | WHEN | THEN | ELSE);
        (starts_clause || continues).then(|| parser.expected_ref("an expression", next))
    }

    fn parse_infix(&self, _: &mut Parser, _: &Expr, _: u8) -> Option<Result<Expr, ParserError>> {
        self.operators.set(self.operators.get() + 1);
        (self.operators.get() > limits::OPERATORS.most).then_some(Err(ParserError::RecursionLimitExceeded))
    }

    fn get_next_precedence(&self, parser: &Parser) -> Option<Result<u8, ParserError>> {
        let next = parser.peek_token_ref();
        Some(Ok(match &next.token {
            Token::CustomBinaryOperator(name) if name == DIV => self.prec_value(Precedence::MulDivModOp),
            Token::CustomBinaryOperator(_) => self.prec_value(Precedence::Eq),
            Token::Caret | Token::StringConcat => self.prec_value(Precedence::MulDivModOp) + 1,
            _ if keyword(next) == Keyword::XOR => self.prec_value(Precedence::Or) + 1,
            _ => return None,
        }))
    }
}
