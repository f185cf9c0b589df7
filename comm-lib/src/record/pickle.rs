//! Writes data as a pickle of protocol 2, with only the opcodes that PyTorch's own dumps have.

use serde_json::Value;

/// The one value that PyTorch writes as a tuple.
const PAIR: &str = "process_group";

pub fn write(value: &Value) -> Vec<u8> {
    let mut out = vec![0x80, 2];
    put(&mut out, value);
    out.push(b'.');
    out
}

fn put(out: &mut Vec<u8>, value: &Value) {
    match value {
        Value::Null => out.push(b'N'),
        Value::Bool(truth) => out.push(if *truth { 0x88 } else { 0x89 }),
        Value::String(text) => put_text(out, text),
        Value::Number(number) => match number.as_i64().map(|n| i32::try_from(n).map_err(|_| n)) {
            Some(Ok(small)) => put_bytes(out, b"J", &small.to_le_bytes()),
            Some(Err(large)) => put_bytes(out, &[0x8a, 8], &large.to_le_bytes()),
            None => put_bytes(out, b"G", &number.as_f64().unwrap_or_default().to_be_bytes()),
        },
        Value::Array(items) => {
            out.extend(b"](");
            items.iter().for_each(|item| put(out, item));
            out.push(b'e');
        }
        Value::Object(fields) => {
            out.extend(b"}(");
            for (key, value) in fields {
                put_text(out, key);
                match value.as_array().map(Vec::as_slice) {
                    Some(pair @ [_, _]) if key == PAIR => {
                        pair.iter().for_each(|item| put(out, item));
                        out.push(0x86);
                    }
                    _ => put(out, value),
                }
            }
            out.push(b'u');
        }
    }
}

fn put_text(out: &mut Vec<u8>, text: &str) {
    put_bytes(out, b"X", &(text.len() as u32).to_le_bytes());
    out.extend(text.as_bytes());
}

fn put_bytes(out: &mut Vec<u8>, opcode: &[u8], bytes: &[u8]) {
    out.extend(opcode);
    out.extend(bytes);
}
