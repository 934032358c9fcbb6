//! The built-in types whose values, or whose arrays, mean more to the proxy than text.

/// Each one's name, its OID, and the OID of its array type.
#[rustfmt::skip]
const TYPES: [(&str, u32, u32); 20] = [
    ("bool", 16, 1000), ("int2", 21, 1005), ("int4", 23, 1007), ("int8", 20, 1016), ("oid", 26, 1028),
    ("float4", 700, 1021), ("float8", 701, 1022), ("numeric", 1700, 1231), ("json", 114, 199), ("jsonb", 3802, 3807),
    ("timestamp", 1114, 1115), ("timestamptz", 1184, 1185), ("date", 1082, 1182), ("time", 1083, 1183),
    ("text", 25, 1009), ("varchar", 1043, 1015), ("bpchar", 1042, 1014), ("uuid", 2950, 2951), ("inet", 869, 1041),
    ("bytea", 17, 1001),
];

/// The OID for a name in `pg_type`, or 0.
pub fn oid_named(name: &str) -> u32 {
    let element = name.trim_start_matches('_');
    TYPES
        .iter()
        .find(|known| known.0 == element)
        .map_or(0, |&(_, own, array)| if element == name { own } else { array })
}

/// The name of a type or of its elements, and whether it is an array.
pub fn describe(oid: u32) -> Option<(&'static str, bool)> {
    TYPES.iter().find(|known| known.1 == oid || known.2 == oid).map(|known| (known.0, known.2 == oid))
}
