//! Writes those forms of Trino's that sqlparser lacks as ones that it has.

use datafusion::sql::sqlparser::keywords::Keyword::*;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use super::tokens::keyword;

/// `VALUES 1, 2` becomes `VALUES (1), (2)`, and `trim(BOTH FROM x)` loses its FROM.
pub fn respelled(tokens: Vec<TokenWithSpan>) -> Vec<TokenWithSpan> {
    let mut out: Vec<TokenWithSpan> = Vec::with_capacity(tokens.len());
    // The depth of brackets of each such VALUES that has not ended.
    let (mut lists, mut depth) = (Vec::new(), 0_usize);
    for token in tokens {
        let supplied = |bracket| TokenWithSpan::new(bracket, token.span);
        let (word, last) = (keyword(&token), out.last().map_or(NoKeyword, keyword));
        if word == FROM && matches!(last, BOTH | LEADING | TRAILING) {
            continue;
        }
        // LESS, IN and `[` start the values of a partition.
        let starts_bare_value = !matches!(token.token, Token::LParen | Token::LBracket | Token::RParen | Token::Comma)
            && !matches!(word, ROW | IN | FROM | AS)
            && !matches!(&token.token, Token::Word(word) if word.value == "less");
        if last == VALUES && starts_bare_value {
            lists.push(depth);
            out.push(supplied(Token::LParen));
        }
        let ends_list = matches!(token.token, Token::RParen | Token::SemiColon)
            || matches!(word, ORDER | LIMIT | OFFSET | FETCH | UNION | EXCEPT | INTERSECT);
        match (&token.token, lists.last() == Some(&depth)) {
            (Token::Comma, true) => {
                out.extend([Token::RParen, Token::Comma, Token::LParen].map(supplied));
                continue;
            }
            (_, true) if ends_list => out.extend(lists.pop().and(out.last()).map(closing)),
            _ => {}
        }
        match token.token {
            Token::LParen | Token::LBracket => depth += 1,
            Token::RParen | Token::RBracket => depth = depth.saturating_sub(1),
            _ => {}
        }
        out.push(token);
    }
    out.extend(lists.pop().and(out.last()).map(closing));
    out
}

fn closing(last: &TokenWithSpan) -> TokenWithSpan {
    TokenWithSpan::new(Token::RParen, last.span)
}
