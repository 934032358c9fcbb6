//! The statements that draw IDs, which the proxy answers itself.

use bytes::Bytes;

use super::lexer::{Kind, Lexer, Token};

/// No such statement has more tokens than this.
const TOKENS_MAX: usize = 32;

/// `SELECT lockstep.next_id(a, b)` or `SELECT * FROM lockstep.next_segment(a, b, c)`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Draw {
    /// The namespace and the name, and for a segment the step.
    pub arguments: Vec<Argument>,
    /// Its column has a name of the client's choice.
    pub has_alias: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Argument {
    Literal(Bytes),
    Null,
    /// From 0.
    Parameter(usize),
}

impl Draw {
    /// Reads what follows the word SELECT.
    pub fn parse(lexer: Lexer) -> Option<Draw> {
        let is_listed = lexer.clone().next()?.is("*");
        let mut tokens = lexer.skip(2 * usize::from(is_listed));
        tokens.next().filter(|schema| *schema.value() == *b"lockstep" && schema.is_name())?;
        let tokens: Vec<Token> = tokens.take(TOKENS_MAX).collect();
        let end = tokens.iter().position(|token| token.is(")")).filter(|_| tokens.len() < TOKENS_MAX)?;
        let [dot, function, open, list @ ..] = &tokens[..end] else { return None };
        let arguments: Vec<_> = list.split(|token| token.is(",")).map(argument).collect::<Option<_>>()?;
        let has_alias = match tokens[end + 1..].iter().filter(|token| !token.is(";")).collect::<Vec<_>>()[..] {
            [] => false,
            [word, alias] if word.is("as") && alias.is_name() => true,
            _ => return None,
        };
        let is_known =
            matches!((&*function.value(), arguments.len(), is_listed), (b"next_id", 2, _) | (b"next_segment", 3, true));
        (is_known && dot.is(".") && open.is("(")).then_some(Draw { arguments, has_alias })
    }

    pub fn is_segment(&self) -> bool {
        self.arguments.len() == 3
    }

    pub fn has_parameters(&self) -> bool {
        self.arguments.iter().any(|argument| matches!(argument, Argument::Parameter(_)))
    }
}

fn argument(tokens: &[Token]) -> Option<Argument> {
    const CASTS: &[&str] = &["text", "varchar", "int", "integer", "bigint", "int4", "int8"];
    let tokens = match tokens {
        [value @ .., first, second, kind] if first.is(":") && second.is(":") && kind.is_any(CASTS) => value,
        all => all,
    };
    let is_number = |token: &Token| token.text[0].is_ascii_digit();
    let text = match tokens {
        [one] if one.is("null") => return Some(Argument::Null),
        [one] if one.kind == Kind::Parameter => {
            return Some(Argument::Parameter(
                str::from_utf8(&one.text[1..]).ok()?.parse::<usize>().ok()?.checked_sub(1)?,
            ));
        }
        [one]
            if is_number(one)
                || one.is_string()
                    && (one.kind != Kind::EscapeString || !one.text.iter().any(|byte| b"\\\n\r".contains(byte))) =>
        {
            one.value().into_owned()
        }
        [sign, one] if sign.is("-") && is_number(one) => [sign.text, one.text].concat(),
        _ => return None,
    };
    Some(Argument::Literal(text.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_call_with_plain_arguments_and_nothing_around_it_is_a_draw() {
        let draw = |text: &str| Draw::parse(Lexer::new(text.as_bytes(), Default::default()));
        let arguments = vec![Argument::Literal("it's".into()), Argument::Parameter(1), Argument::Literal("-5".into())];
        assert_eq!(
            draw("* from LOCKSTEP.next_segment('it''s', $2::text, -5);"),
            Some(Draw { arguments, has_alias: false })
        );
        assert!(draw("lockstep.next_id($1, $2) AS id").unwrap().has_alias);
        for text in [
            "lockstep.next_id('a', 'b') + 1",
            "lockstep.next_id('a', 'b') from t",
            "lockstep.next_id(a, 'b')",
            "lockstep.next_segment('a', 'b', 1)",
            "lockstep.next_id('a', E'\\x62')",
            "1",
        ] {
            assert_eq!(draw(text), None, "{text}");
        }
    }
}
