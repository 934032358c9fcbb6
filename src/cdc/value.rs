//! PostgreSQL's text for a value, as natural JSON with nothing lost.

/// How a type's values are written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Form {
    element: Element,
    is_array: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Element {
    Boolean,
    Number,
    Json,
    Timestamp,
    /// `numeric` too, since most readers of JSON would round it.
    Text,
}

impl Form {
    /// For a built-in type's OID. Any other is text.
    pub fn of(type_oid: u32) -> Form {
        let (name, is_array) = crate::wire::types::describe(type_oid).unwrap_or_default();
        let element = match name {
            "bool" => Element::Boolean,
            "int2" | "int4" | "int8" | "oid" | "float4" | "float8" => Element::Number,
            "json" | "jsonb" => Element::Json,
            "timestamp" | "timestamptz" => Element::Timestamp,
            _ => Element::Text,
        };
        Form { element, is_array }
    }

    pub fn put(self, text: &[u8], out: &mut Vec<u8>) {
        match text.first() {
            Some(b'{') if self.is_array => put_array(self.element, text, out),
            // Bounds other than the usual ones have no place in a JSON array.
            _ if self.is_array => put_string(text, out),
            _ => self.element.put(text, out),
        }
    }
}

impl Element {
    fn put(self, text: &[u8], out: &mut Vec<u8>) {
        match self {
            Element::Boolean => out.extend(if text == b"t" { b"true".as_slice() } else { b"false" }),
            Element::Number if text.last().is_some_and(u8::is_ascii_digit) => out.extend(text),
            // JSON has raw line ends only between its tokens.
            Element::Json => {
                out.extend(text.iter().map(|&byte| if byte == b'\n' || byte == b'\r' { b' ' } else { byte }))
            }
            Element::Timestamp if text.get(10) == Some(&b' ') && !text.ends_with(b"BC") => {
                let (time, zone) =
                    text[11..].strip_suffix(b"+00").map_or((&text[11..], b"".as_slice()), |time| (time, b"Z"));
                [b"\"", &text[..10], b"T", time, zone, b"\""].iter().for_each(|part| out.extend(*part));
            }
            _ => put_string(text, out),
        }
    }
}

pub fn put_string(text: &[u8], out: &mut Vec<u8>) {
    serde_json::to_writer(out, &String::from_utf8_lossy(text)).expect("a vector takes any string");
}

fn put_array(element: Element, mut text: &[u8], out: &mut Vec<u8>) {
    while let Some(&first) = text.first() {
        let length = match first {
            b'{' | b'}' | b',' => {
                out.push(if first == b',' { first } else { first - b'{' + b'[' });
                1
            }
            b'"' => {
                let (mut unquoted, mut at) = (Vec::new(), 1);
                while text.get(at).is_some_and(|&byte| byte != b'"') {
                    at += usize::from(text[at] == b'\\');
                    unquoted.extend(text.get(at));
                    at += 1;
                }
                element.put(&unquoted, out);
                at + 1
            }
            _ => {
                let bare = text.split(|byte| b",}".contains(byte)).next().unwrap_or_default();
                if bare == b"NULL" {
                    out.extend(b"null")
                } else {
                    element.put(bare, out)
                }
                bare.len()
            }
        };
        text = text.get(length..).unwrap_or_default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_natural_and_keep_every_digit() {
        for (type_oid, text, json) in [
            (16, "f", "false"),
            (20, "-9223372036854775808", "-9223372036854775808"),
            (701, "5e-324", "5e-324"),
            (701, "-Infinity", r#""-Infinity""#),
            (1700, "1.10", r#""1.10""#),
            (114, "{\"a\":\n1.10}", r#"{"a": 1.10}"#),
            (1184, "2030-01-31 12:00:00.000001+00", r#""2030-01-31T12:00:00.000001Z""#),
            (1114, "0044-03-15 00:00:00 BC", r#""0044-03-15 00:00:00 BC""#),
            (1007, "{{1,NULL},{3,4}}", "[[1,null],[3,4]]"),
            (1007, "[0:0]={1}", r#""[0:0]={1}""#),
            (1009, r#"{a,"NULL","b \"\\}",""}"#, r#"["a","NULL","b \"\\}",""]"#),
            (99_999, "(1,\"x\")", r#""(1,\"x\")""#),
        ] {
            let mut out = Vec::new();
            Form::of(type_oid).put(text.as_bytes(), &mut out);
            assert_eq!(String::from_utf8(out).unwrap(), json);
        }
    }
}
