//! What sqlparser must know to read the queries of both dialects.

use std::any::TypeId;
use std::cell::Cell;

use datafusion::sql::sqlparser::ast::{self, Expr};
use datafusion::sql::sqlparser::dialect::{Dialect, MySqlDialect, Precedence};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::{Span, Token};
use hydrofoil_conf::Error;

use super::tokens::{DIV, keyword};
use crate::limits;

#[derive(Debug)]
pub struct Grammar {
    is_trino: bool,
    operators: Cell<usize>,
    /// sqlparser backtracks, which can take exponential time on nested mistakes.
    attempts_left: Cell<usize>,
}

impl Grammar {
    pub fn new(token_count: usize, dialect: hydrofoil_conf::Dialect) -> Self {
        let is_trino = dialect == hydrofoil_conf::Dialect::Trino;
        Self { is_trino, operators: Cell::new(0), attempts_left: Cell::new(10_000 + 4 * token_count) }
    }

    /// If a lambda comes next. In StarRocks' dialect, an arrow before a string follows a JSON path.
    fn lambda_parameter_count(&self, parser: &Parser) -> Option<usize> {
        let token = |ahead| &parser.peek_nth_token_ref(ahead).token;
        let is_name = |ahead| matches!(token(ahead), Token::Word(_));
        let (count, arrow) = match token(0) {
            Token::LParen => {
                let others =
                    (1..MOST_PARAMETERS).take_while(|at| is_name(2 * at - 1) && *token(2 * at) == Token::Comma);
                let count = others.count() + 1;
                (is_name(2 * count - 1) && *token(2 * count) == Token::RParen).then_some((count, 2 * count + 1))?
            }
            _ => is_name(0).then_some((1, 1))?,
        };
        let is_path = !self.is_trino && count == 1 && matches!(token(arrow + 1), Token::SingleQuotedString(_));
        (*token(arrow) == Token::Arrow && !is_path).then_some(count)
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

const MOST_PARAMETERS: usize = 16;

fn lambda(parser: &mut Parser, count: usize) -> Result<Expr, ParserError> {
    let mut names = Vec::with_capacity(count);
    while !parser.consume_token(&Token::Arrow) {
        let next = parser.next_token();
        if let Token::Word(word) = next.token {
            names.push(ast::LambdaFunctionParameter { name: word.into_ident(next.span), data_type: None });
        }
    }
    let (params, body) = (ast::OneOrManyWithParens::Many(names), parser.parse_expr()?.into());
    Ok(Expr::Lambda(ast::LambdaFunction { params, body, syntax: ast::LambdaSyntax::Arrow }))
}

/// The type is left as a name whose span has its text.
fn trino_cast(parser: &mut Parser) -> Result<Expr, ParserError> {
    let kind =
        if keyword(&parser.next_token()) == Keyword::CAST { ast::CastKind::Cast } else { ast::CastKind::TryCast };
    parser.expect_token(&Token::LParen)?;
    let expr = parser.parse_expr()?.into();
    parser.expect_keyword_is(Keyword::AS)?;
    let (mut span, mut depth) = (Span::empty(), 0);
    loop {
        let next = parser.next_token();
        match next.token {
            Token::RParen if depth == 0 && span != Span::empty() => break,
            Token::EOF => return parser.expected("a type", next),
            Token::LParen => depth += 1,
            Token::RParen => depth -= 1,
            _ => {}
        }
        span = span.union(&next.span);
    }
    let data_type = ast::DataType::Custom(vec![ast::Ident::with_span(span, "type")].into(), Vec::new());
    Ok(Expr::Cast { kind, expr, data_type, array: false, format: None })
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

    fn allow_extract_custom(&self) -> bool {
        self.is_trino
    }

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
        if let Some(count) = self.lambda_parameter_count(parser) {
            return Some(lambda(parser, count));
        }
        let next = parser.peek_token_ref();
        if self.is_trino && matches!(keyword(next), CAST | TRY_CAST) {
            return Some(trino_cast(parser));
        }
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
            Token::StringConcat if self.is_trino => self.prec_value(Precedence::PlusMinus) - 1,
            Token::Arrow => self.prec_value(Precedence::DoubleColon),
            Token::Caret | Token::StringConcat => self.prec_value(Precedence::MulDivModOp) + 1,
            _ if keyword(next) == Keyword::XOR => self.prec_value(Precedence::Or) + 1,
            _ => return None,
        }))
    }
}
