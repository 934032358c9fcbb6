//! Reads the text format of COPY TO, in pieces that may end anywhere.

type Row = Vec<Option<Vec<u8>>>;

pub struct CopyText {
    columns: usize,
    /// The start of a line whose end has not come.
    partial: Vec<u8>,
}

impl CopyText {
    pub fn new(columns: usize) -> CopyText {
        CopyText { columns, partial: Vec::new() }
    }

    /// The rows that this piece completes.
    pub fn feed(&mut self, piece: &[u8]) -> Vec<Row> {
        let mut rows = Vec::new();
        for line in piece.split_inclusive(|&byte| byte == b'\n') {
            self.partial.extend(line);
            if self.partial.ends_with(b"\n") {
                rows.push(fields(&self.partial).take(self.columns).map(value).collect());
                self.partial.clear();
            }
        }
        rows
    }
}

/// The values of a line, still escaped.
pub fn fields(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    line.strip_suffix(b"\n").unwrap_or(line).split(|&byte| byte == b'\t')
}

pub fn value(field: &[u8]) -> Option<Vec<u8>> {
    if field == b"\\N" {
        return None;
    }
    let mut bytes = field.iter().copied();
    let unescaped = std::iter::from_fn(|| match bytes.next()? {
        b'\\' => bytes
            .next()
            .map(|letter| b"btnvfr".iter().position(|&known| known == letter).map_or(letter, |at| 8 + at as u8)),
        byte => Some(byte),
    });
    Some(unescaped.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_read_the_same_wherever_the_text_is_cut() {
        let text = b"a\\tb\t\\N\n\\\\N\\b\\n\\v\\f\\r\t\n";
        let expected = [vec![Some(b"a\tb".to_vec()), None], vec![Some(b"\\N\x08\n\x0b\x0c\r".to_vec()), Some(vec![])]];
        for cut in 0..text.len() {
            let mut reader = CopyText::new(2);
            assert_eq!([reader.feed(&text[..cut]), reader.feed(&text[cut..])].concat(), expected);
        }
        assert_eq!(CopyText::new(0).feed(b"\n"), [Row::new()]);
    }
}
