use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value as Json, json};

use super::*;

/// The same cases in every run.
pub fn seeded() -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(4);
    ProptestConfig { rng_seed, failure_persistence: None, ..ProptestConfig::default() }
}

fn expand(node: Node) -> Json {
    match node.value {
        Value::None => Json::Null,
        Value::False | Value::True => node.is_true().into(),
        Value::Int(value) => value.into(),
        Value::Float(_) => node.float().into(),
        Value::Text(_) => node.text().into(),
        Value::List(_) => node.items().map(expand).collect(),
        Value::Dict(_) => {
            node.pairs().map(|(key, value)| (key.text().unwrap_or("?"), expand(value))).collect()
        }
    }
}

fn load(bytes: &[u8]) -> Result<Json, Error> {
    read(bytes, &mut Document::default()).map(expand)
}

/// Fills containers one item at a time, which makes them move.
fn write(value: &Json, out: &mut Vec<u8>) {
    let text = |text: &str, out: &mut Vec<u8>| {
        out.extend([b"X", &(text.len() as u32).to_le_bytes()[..], text.as_bytes()].concat());
    };
    match value {
        Json::Null => out.push(b'N'),
        Json::Bool(value) => out.push(if *value { 0x88 } else { 0x89 }),
        Json::Number(n) => {
            out.extend([&[0x8a, 8][..], &n.as_i64().unwrap().to_le_bytes()].concat())
        }
        Json::String(value) => text(value, out),
        Json::Array(items) => {
            out.push(b']');
            for item in items {
                write(item, out);
                out.push(b'a');
            }
        }
        Json::Object(pairs) => {
            out.push(b'}');
            for (key, value) in pairs {
                text(key, out);
                write(value, out);
                out.push(b's');
            }
        }
    }
}

fn data() -> impl Strategy<Value = Json> {
    let leaf = prop_oneof![
        Just(Json::Null),
        any::<bool>().prop_map(Json::from),
        any::<i64>().prop_map(Json::from),
        ".{0,6}".prop_map(Json::from),
    ];
    leaf.prop_recursive(4, 40, 8, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..8).prop_map(Json::from),
            prop::collection::vec((".{0,4}", inner), 0..8).prop_map(Json::from_iter),
        ]
    })
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn both_forms_read_back_and_no_part_of_a_pickle_does(value in data(), cut: prop::sample::Index) {
        let mut bytes = b"\x80\x02".to_vec();
        write(&value, &mut bytes);
        bytes.push(b'.');
        prop_assert_eq!(&load(&bytes).unwrap(), &value);
        prop_assert_eq!(load(&bytes[..cut.index(bytes.len())]), Err(Error::Truncated));
        let json = read_json(value.to_string().as_bytes(), &mut Document::default()).map(expand);
        prop_assert_eq!(json, Ok(value));
    }

    #[test]
    fn whatever_is_accepted_expands_within_the_limit(
        codes in prop::collection::vec(prop::sample::select(&b"]]}((eeuashhqqN\x00\x00\x01\x85\x86t"[..]), 0..24),
    ) {
        let bytes = [b"]q\x00", &codes[..], b"."].concat();
        if let Ok(value) = load(&bytes) {
            prop_assert!(value.to_string().len() as u64 <= 8 * MAX_EXPANSION * bytes.len() as u64);
        }
    }
}

#[test]
fn pythons_own_pickles_are_read() {
    let want = json!({"a": [[1, -2], 2.5, 1u64 << 40], "b": [[1, -2]], "é": null});
    // t = (1, -2); pickle.dumps({"a": [t, 2.5, 1 << 40], "b": [t], "é": None}, protocol)
    let pickles: [&[u8]; 2] = [
        b"\x80\x02}q\x00(X\x01\x00\x00\x00aq\x01]q\x02(K\x01J\xfe\xff\xff\xff\x86q\x03G@\x04\x00\x00\x00\x00\x00\x00\x8a\x06\x00\x00\x00\x00\x00\x01eX\x01\x00\x00\x00bq\x04]q\x05h\x03aX\x02\x00\x00\x00\xc3\xa9q\x06Nu.",
        b"\x80\x05\x956\x00\x00\x00\x00\x00\x00\x00}\x94(\x8c\x01a\x94]\x94(K\x01J\xfe\xff\xff\xff\x86\x94G@\x04\x00\x00\x00\x00\x00\x00\x8a\x06\x00\x00\x00\x00\x00\x01e\x8c\x01b\x94]\x94h\x03a\x8c\x02\xc3\xa9\x94Nu.",
    ];
    for pickle in pickles {
        assert_eq!(load(pickle).unwrap(), want);
    }
}

#[test]
fn what_is_not_plain_data_or_is_past_a_limit_is_refused() {
    let doubling = b"h\x00h\x00\x86q\x00".repeat(30);
    for (case, bytes, want) in [
        ("an import", b"\x80\x02ccollections\nOrderedDict\n)R.".to_vec(), Error::Opcode(b'c')),
        ("a call", b"\x80\x04N)R.".to_vec(), Error::Opcode(b'R')),
        ("a cycle", b"]q\x00h\x00a.".to_vec(), Error::Cycle),
        ("nested marks", b"](".repeat(99), Error::Depth),
        ("nested tuples", [&b"N"[..], &[0x85; 99]].concat(), Error::Depth),
        ("doubling", [b"Nq\x00", &doubling[..], b"."].concat(), Error::Expansion),
        ("a far memo slot", b"Nr\xff\xff\xff\x00.".to_vec(), Error::Malformed),
        ("a long string", b"\x8d\xff\xff\xff\xff\xff\xff\xff\xffx".to_vec(), Error::Truncated),
    ] {
        assert_eq!(load(&bytes), Err(want), "{case}");
    }
    assert_eq!(read_json(&[b'['; 99], &mut Document::default()).err(), Some(Error::Depth));
    assert_eq!(Document::default().reset(MAX_BYTES + 1), Err(Error::Size));
}
