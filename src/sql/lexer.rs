//! Splits SQL into tokens and statements the way PostgreSQL's scanner does, in any client encoding.
//!
//! One pass, no recursion, and no input is an error: what is left open runs to the end.

use std::borrow::Cow;
use std::ops::Range;

/// How to find the end of a character that starts with a byte above 127.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Encoding {
    #[default]
    Utf8,
    SingleByte,
    /// BIG5, GBK, UHC and the like, whose second byte can look like ASCII.
    DoubleByte,
    ShiftJis,
    Gb18030,
    Euc,
    EucTw,
}

impl Encoding {
    /// The family of a `client_encoding`, as the server reports it.
    pub fn named(name: &[u8]) -> Encoding {
        match name {
            b"UTF8" | b"UNICODE" | b"SQL_ASCII" => Encoding::Utf8,
            b"BIG5" | b"GBK" | b"UHC" | b"JOHAB" => Encoding::DoubleByte,
            b"SJIS" | b"SHIFT_JIS_2004" => Encoding::ShiftJis,
            b"GB18030" => Encoding::Gb18030,
            b"EUC_TW" => Encoding::EucTw,
            _ if name.starts_with(b"EUC_") => Encoding::Euc,
            _ => Encoding::SingleByte,
        }
    }

    /// The length of the character at the start of `text`.
    fn width(self, text: &[u8]) -> usize {
        let width = match (self, text[0]) {
            (_, ..0x80) | (Encoding::SingleByte, _) | (Encoding::ShiftJis, 0xA1..=0xDF) => 1,
            (Encoding::Utf8, _) => 1 + text[1..].iter().take(3).take_while(|&&byte| byte & 0xC0 == 0x80).count(),
            (Encoding::Gb18030, _) if text.get(1).is_some_and(u8::is_ascii_digit) => 4,
            (Encoding::EucTw, 0x8E) => 4,
            (Encoding::Euc | Encoding::EucTw, 0x8F) => 3,
            _ => 2,
        };
        width.min(text.len())
    }

    /// Counts characters, which is what the position in an error counts.
    pub fn count(self, mut text: &[u8]) -> usize {
        let mut count = 0;
        while !text.is_empty() {
            text = &text[self.width(text)..];
            count += 1;
        }
        count
    }
}

/// The session settings that change how text is scanned.
#[derive(Clone, Copy, Debug, Default)]
pub struct Dialect {
    pub encoding: Encoding,
    /// `standard_conforming_strings` is off.
    pub backslash_escapes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A keyword or a bare identifier.
    Word,
    /// An identifier in double quotes.
    Quoted,
    /// A string in single quotes, where a backslash is itself.
    String,
    /// A string in single quotes, where a backslash escapes.
    EscapeString,
    DollarString,
    /// `$1`.
    Parameter,
    /// A number, or one character of punctuation or of an operator.
    Other,
    /// A quote or a comment that never closes.
    Unclosed,
}

#[derive(Clone, Copy, Debug)]
pub struct Token<'a> {
    pub kind: Kind,
    pub text: &'a [u8],
    pub start: usize,
}

impl<'a> Token<'a> {
    /// Whether this is the keyword or the punctuation `text`, given in lower case.
    pub fn is(&self, text: &str) -> bool {
        self.text.eq_ignore_ascii_case(text.as_bytes())
    }

    pub fn is_any(&self, texts: &[&str]) -> bool {
        texts.iter().any(|text| self.is(text))
    }

    pub fn end(&self) -> usize {
        self.start + self.text.len()
    }

    pub fn is_name(&self) -> bool {
        matches!(self.kind, Kind::Word | Kind::Quoted)
    }

    pub fn is_string(&self) -> bool {
        matches!(self.kind, Kind::String | Kind::EscapeString | Kind::DollarString)
    }

    /// What a name or a string stands for. Backslash escapes are left as they are.
    pub fn value(&self) -> Cow<'a, [u8]> {
        let text = self.text;
        match self.kind {
            Kind::Word if text.iter().any(u8::is_ascii_uppercase) => text.to_ascii_lowercase().into(),
            Kind::DollarString => {
                let tag = memchr::memchr(b'$', &text[1..]).map_or(0, |end| end + 2);
                text[tag..text.len() - tag].into()
            }
            Kind::Quoted | Kind::String | Kind::EscapeString => {
                let quote = text[text.len() - 1];
                let inner = &text[1 + usize::from(text[0] != quote)..text.len() - 1];
                if !inner.contains(&quote) {
                    return inner.into();
                }
                let mut doubled = false;
                let once = |&byte: &u8| {
                    doubled = byte == quote && !doubled;
                    byte != quote || doubled
                };
                inner.iter().copied().filter(once).collect()
            }
            _ => text.into(),
        }
    }
}

/// The tokens of a text, without white space and comments.
#[derive(Clone)]
pub struct Lexer<'a> {
    text: &'a [u8],
    at: usize,
    dialect: Dialect,
}

impl<'a> Lexer<'a> {
    pub fn new(text: &'a [u8], dialect: Dialect) -> Lexer<'a> {
        Lexer { text, at: 0, dialect }
    }

    fn rest(&self) -> &'a [u8] {
        &self.text[self.at..]
    }

    /// Whether the next token is an opening parenthesis.
    pub fn precedes_parenthesis(&self) -> bool {
        match self.rest().trim_ascii_start().first() {
            Some(b'/' | b'-' | b'\x0b') => self.clone().next().is_some_and(|next| next.is("(")),
            first => first == Some(&b'('),
        }
    }

    fn step(&mut self) {
        self.at += self.dialect.encoding.width(self.rest());
    }

    fn step_while(&mut self, wanted: impl Fn(u8) -> bool) {
        while let Some(&byte) = self.text.get(self.at)
            && wanted(byte)
        {
            if byte.is_ascii() { self.at += 1 } else { self.step() }
        }
    }

    /// Moves past a block comment, and says whether it closed.
    fn comment(&mut self) -> bool {
        let mut depth = 0usize;
        loop {
            match self.rest() {
                [] => return false,
                [b'/', b'*', ..] => (depth, self.at) = (depth + 1, self.at + 2),
                [b'*', b'/', ..] => (depth, self.at) = (depth - 1, self.at + 2),
                _ => self.step(),
            }
            if depth == 0 {
                return true;
            }
        }
    }

    fn quoted(&mut self, kind: Kind) -> Kind {
        let quote = self.rest()[0];
        self.at += 1;
        loop {
            match *self.rest() {
                [] => return Kind::Unclosed,
                [b'\\', _, ..] if kind == Kind::EscapeString => self.at += 1,
                [first, second, ..] if first == quote && second == quote => self.at += 1,
                [first, ..] if first == quote => {
                    self.at += 1;
                    if kind != Kind::EscapeString || !self.continues() {
                        return kind;
                    }
                }
                _ => {}
            }
            self.step();
        }
    }

    /// A string goes on, with its escapes, in another that follows on a later line. Moves to
    /// that one's opening quote if there is one.
    fn continues(&mut self) -> bool {
        let mut ahead = self.clone();
        ahead.skip_blanks();
        let continues =
            ahead.rest().starts_with(b"'") && self.text[self.at..ahead.at].iter().any(|byte| b"\n\r".contains(byte));
        if continues {
            self.at = ahead.at;
        }
        continues
    }

    fn skip_blanks(&mut self) {
        loop {
            match self.rest() {
                [b' ' | b'\t'..=b'\r', ..] => self.at += 1,
                [b'-', b'-', ..] => self.step_while(|byte| byte != b'\n' && byte != b'\r'),
                _ => return,
            }
        }
    }

    fn dollar(&mut self) -> Kind {
        let start = self.at;
        self.at += 1;
        if self.rest().first().is_some_and(u8::is_ascii_digit) {
            self.step_while(|byte| byte.is_ascii_digit());
            return Kind::Parameter;
        }
        self.step_while(is_word_part);
        if !self.rest().starts_with(b"$") {
            self.at = start + 1;
            return Kind::Other;
        }
        self.at += 1;
        let tag = &self.text[start..self.at];
        let close = memchr::memmem::find(self.rest(), tag);
        self.at = close.map_or(self.text.len(), |offset| self.at + offset + tag.len());
        close.map_or(Kind::Unclosed, |_| Kind::DollarString)
    }
}

fn is_word_part(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_' || byte >= 0x80
}

impl<'a> Iterator for Lexer<'a> {
    type Item = Token<'a>;

    fn next(&mut self) -> Option<Token<'a>> {
        loop {
            self.skip_blanks();
            let start = self.at;
            let kind = match *self.rest() {
                [] => return None,
                [b'/', b'*', ..] if self.comment() => continue,
                [b'/', b'*', ..] => Kind::Unclosed,
                [b'"', ..] => self.quoted(Kind::Quoted),
                [b'\'', ..] if self.dialect.backslash_escapes => self.quoted(Kind::EscapeString),
                [b'\'', ..] => self.quoted(Kind::String),
                [b'e' | b'E', b'\'', ..] => {
                    self.at += 1;
                    self.quoted(Kind::EscapeString)
                }
                [b'$', ..] => self.dollar(),
                [b'0'..=b'9', ..] => {
                    self.step_while(|byte| byte.is_ascii_digit());
                    Kind::Other
                }
                [byte, ..] if is_word_part(byte) => {
                    self.step_while(|byte| is_word_part(byte) || byte == b'$');
                    Kind::Word
                }
                _ => {
                    self.at += 1;
                    Kind::Other
                }
            };
            return Some(Token { kind, text: &self.text[start..self.at], start });
        }
    }
}

/// A string is not split any further than this, and a Query with more is refused.
pub const STATEMENTS_MAX: usize = 1_000_000;

/// The statements of a string, each from its first token to its last.
pub struct Split {
    pub statements: Vec<Range<usize>>,
    /// Every quote, comment, parenthesis and body closes, so text can be added between statements.
    pub balanced: bool,
}

/// The split of a text, unless that is plainly one statement.
pub fn split_if_several(text: &[u8], dialect: Dialect) -> Option<Split> {
    memchr::memchr(b';', text.trim_ascii_end().strip_suffix(b";").unwrap_or(text))?;
    Some(split(text, dialect)).filter(|split| !split.balanced || split.statements.len() > 1)
}

/// Splits at the semicolons outside parentheses and `BEGIN ATOMIC` bodies.
pub fn split(text: &[u8], dialect: Dialect) -> Split {
    let mut split = Split { statements: Vec::new(), balanced: true };
    let (mut parentheses, mut in_body, mut head) = (0i64, false, None);
    let mut current: Option<Range<usize>> = None;
    let mut previous: Option<Token> = None;
    for token in Lexer::new(text, dialect) {
        let follows = |words: &[&str]| previous.is_some_and(|previous| previous.is_any(words));
        // Whether the statement is CREATE FUNCTION or the like, or so far could be.
        head = match head {
            _ if previous.is_none() => token.is("create").then_some(false),
            Some(false) if !token.is_any(&["or", "replace"]) => {
                token.is_any(&["function", "procedure"]).then_some(true)
            }
            head => head,
        };
        match token.text {
            b";" if parentheses <= 0 && !in_body => {
                split.statements.extend(current.take());
                if split.statements.len() > STATEMENTS_MAX {
                    return split;
                }
                previous = None;
                continue;
            }
            b"(" => parentheses += 1,
            b")" => parentheses -= 1,
            _ if token.kind == Kind::Unclosed => split.balanced = false,
            _ if parentheses == 0 && token.is("atomic") && follows(&["begin"]) && head == Some(true) => in_body = true,
            _ if in_body && token.is("end") && follows(&[";", "atomic"]) => in_body = false,
            _ => {}
        }
        current = Some(current.map_or(token.start, |range| range.start)..token.end());
        previous = Some(token);
    }
    split.statements.extend(current);
    split.balanced &= parentheses == 0 && !in_body;
    split
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn statements(text: &[u8], dialect: Dialect) -> Vec<&[u8]> {
        split(text, dialect).statements.into_iter().map(|range| &text[range]).collect()
    }

    #[test]
    fn a_semicolon_splits_only_where_postgresql_would_split() {
        for (text, count) in [
            ("a; b;; ;c", 3),
            ("-- ;\n/* /* ; */ ; */", 0),
            (r#"a ';''' ";""" $$;$$ $x$ $$; $x$"#, 1),
            (r"a E'\';' ; b '\'; c", 3),
            ("a E'x'\n'\\';' ; b", 2),
            ("a$b$ ; c$b$", 2),
            ("create view v as select begin atomic from t; b", 2),
            ("create rule r as on insert to t do (a; b); c", 2),
            ("create function f() begin atomic select case when a then b end; select 2; end; c", 2),
            ("select begin atomic; b", 2),
        ] {
            assert_eq!(statements(text.as_bytes(), Dialect::default()).len(), count, "{text}");
        }
    }

    #[test]
    fn a_trail_byte_that_looks_like_a_backslash_escapes_nothing() {
        let dialect = Dialect { encoding: Encoding::named(b"SJIS"), backslash_escapes: true };
        assert_eq!(statements(b"a '\x95\\'; b", dialect), [b"a '\x95\\'".as_slice(), b"b"]);
        assert_eq!(dialect.encoding.count(b"a\x95\\\xB1"), 3);
    }

    #[test]
    fn what_is_left_open_is_unbalanced() {
        for text in ["a '", "a \"", "a /* /* */", "a $x$ $y$", "a (", "create function f() begin atomic a;"] {
            assert!(!split(text.as_bytes(), Dialect::default()).balanced, "{text}");
        }
    }

    #[test]
    fn names_and_strings_give_their_values() {
        let values: Vec<_> =
            Lexer::new(br#"Ab "A""b" 'it''s' E'x' $t$y$t$"#, Dialect::default()).map(|token| token.value()).collect();
        assert_eq!(values, [b"ab".as_slice(), b"A\"b", b"it's", b"x", b"y"]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::with_cases(2000) })]

        #[test]
        fn tokens_of_any_bytes_are_in_order_and_have_values(
            text in prop::collection::vec(prop::sample::select(b"ae'\"$\\/*-;(1 \n\x8f\xe2".to_vec()), 0..30),
            encoding in prop::sample::select(vec![Encoding::Utf8, Encoding::ShiftJis, Encoding::Gb18030, Encoding::Euc]),
            backslash_escapes: bool,
        ) {
            let mut end = 0;
            for token in Lexer::new(&text, Dialect { encoding, backslash_escapes }) {
                prop_assert!(token.start >= end && !token.text.is_empty());
                prop_assert!(token.value().len() <= token.text.len());
                end = token.end();
            }
        }
    }
}
