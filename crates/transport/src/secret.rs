//! Trust between machines that share a secret, and have no authority to sign for them.

use rcgen::{CertificateParams, KeyPair, PKCS_ED25519};
use ring::hmac;
use subtle::ConstantTimeEq;

use crate::Identity;

/// What an Ed25519 key in PKCS #8 has before its seed (RFC 8410).
const KEY_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

/// Both ends work out the same certificate and password, so each can tell that the other has the secret.
pub struct SharedSecret {
    /// For the server to show, and the client to trust.
    pub identity: Identity,
    /// For the client to show.
    pub password: String,
    /// For the job's ranks. It gives away neither of the others.
    pub job_key: String,
}

impl SharedSecret {
    /// The name in the certificate. It is never looked up.
    pub const HOST: &str = "rankwarden.invalid";

    /// Jobs with one secret and different names do not take each other's nodes for their own.
    pub fn new(secret: &[u8], job: &str) -> Result<Self, rcgen::Error> {
        let secret = hmac::Key::new(hmac::HMAC_SHA256, secret);
        let derive = |purpose| hmac::sign(&secret, format!("{purpose} {job}").as_bytes());
        let key = [KEY_PREFIX, derive("key").as_ref()].concat();
        let key = KeyPair::from_pkcs8_der_and_sign_algo(&key.into(), &PKCS_ED25519)?;
        let certificate = CertificateParams::new([Self::HOST.into()])?.self_signed(&key)?;
        let (certificate, key) = (certificate.pem().into(), key.serialize_pem().into());
        let [password, job_key] = ["password", "ranks"].map(|purpose| hex::encode(derive(purpose)));
        Ok(Self { identity: Identity { certificate, key }, password, job_key })
    }
}

/// Compares two tokens, in constant time.
pub fn is_same_token(a: &str, b: &str) -> bool {
    a.as_bytes().ct_eq(b.as_bytes()).into()
}
