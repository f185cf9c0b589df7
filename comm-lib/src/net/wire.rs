//! Messages: eight bytes that name the protocol and its version, the job's id, a length, and JSON.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use rankwarden_protocol::Symptom;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const MAGIC: [u8; 8] = *b"RWCOMM01";
/// The addresses of the largest job fit.
const MAX_LENGTH: u64 = 4 << 20;
/// A caller that says nothing for this long, such as a port scan, is dropped.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

/// The first message on a connection to an endpoint.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// What follows is one direction of a link.
    Data {
        link: u64,
        from: u32,
        lane: u8,
    },
    Alarm(Alarm),
    Question(DesyncQuery),
}

/// Tells a rank that a group has failed.
#[derive(Clone, Serialize, Deserialize)]
pub struct Alarm {
    /// The id of the group that has failed.
    pub group: u64,
    /// The rank that met the error, in the whole job.
    pub origin: u32,
    pub reason: String,
    /// The kind of error that the receivers report.
    pub symptom: Symptom,
}

/// Asks a rank whether it has joined an operation.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct DesyncQuery {
    pub group: u64,
    /// The asker's rank in that group.
    pub asker: u32,
    /// The collective that it waits in, from 1.
    pub collective: u64,
}

pub fn send(stream: &mut TcpStream, job: u64, message: &impl Serialize) -> io::Result<()> {
    let json = serde_json::to_vec(message)?;
    let length = (json.len() as u64).to_le_bytes();
    stream.write_all(&[&MAGIC[..], &job.to_le_bytes(), &length, &json].concat())
}

/// Reads one message and no byte more. Each read may take as long as `patience`.
pub fn receive<T: DeserializeOwned>(
    stream: &mut TcpStream,
    job: u64,
    patience: Duration,
) -> io::Result<T> {
    stream.set_read_timeout(Some(patience))?;
    let mut header = [[0; 8]; 3];
    read_exact(stream, header.as_flattened_mut())?;
    let [magic, of_job, length] = header;
    let length = u64::from_le_bytes(length);
    if magic != MAGIC || of_job != job.to_le_bytes() || length > MAX_LENGTH {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "another kind of program answered"));
    }
    let mut json = vec![0; length as usize];
    read_exact(stream, &mut json)?;
    Ok(serde_json::from_slice(&json)?)
}

/// Says "timed out" and "closed" where the system says "try again" and "unexpected end".
pub fn read_exact(stream: &mut TcpStream, buffer: &mut [u8]) -> io::Result<()> {
    stream.read_exact(buffer).map_err(|error| match error.kind() {
        io::ErrorKind::WouldBlock => io::ErrorKind::TimedOut.into(),
        io::ErrorKind::UnexpectedEof => {
            io::Error::new(error.kind(), "the other side has closed the connection")
        }
        _ => error,
    })
}
