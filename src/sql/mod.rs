//! SQL as text: tokens, statements, what they may do, and quoting.
//!
//! Nothing here decides what a follower stores. A misjudged statement can cost time, or make a
//! reply wait for a fence, and in doubt a statement is taken to do everything.

pub mod ddl;
pub mod draw;
pub mod effects;
pub mod lexer;
pub mod statement;

/// Quotes an identifier.
pub fn identifier(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// Quotes a name and its schema.
pub fn qualified(schema: &str, name: &str) -> String {
    format!("{}.{}", identifier(schema), identifier(name))
}

/// Quotes a string, whatever `standard_conforming_strings` says.
pub fn literal(text: &str) -> String {
    format!("E'{}'", text.replace('\\', "\\\\").replace('\'', "''"))
}

/// The text of an array with these elements.
pub fn array(elements: &[impl ToString]) -> String {
    let quoted: Vec<String> = elements
        .iter()
        .map(|element| format!("\"{}\"", element.to_string().replace('\\', "\\\\").replace('"', "\\\"")))
        .collect();
    format!("{{{}}}", quoted.join(","))
}

/// Quotes text in any client encoding, between dollar signs with a tag that it does not hold.
pub fn dollar_quoted(text: &[u8]) -> Vec<u8> {
    let tag = std::iter::repeat_with(|| format!("$q{:x}", rand::random::<u64>()))
        .find(|tag| memchr::memmem::find(text, tag.as_bytes()).is_none())
        .expect("the search has no end");
    [tag.as_bytes(), b"$", text, tag.as_bytes(), b"$"].concat()
}
