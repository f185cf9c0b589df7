//! The endpoint's certificate. It is self-signed, and each pod is told to trust it and no other.
//!
//! It is kept in a Secret, so that running pods still trust the operator after it restarts.

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{Api, PostParams};
use rankwarden_transport::Identity;

use crate::{Config, Error};

const CERTIFICATE: &str = "tls.crt";
const KEY: &str = "tls.key";

pub async fn load_or_make(
    client: &kube::Client,
    config: &Config,
    host: &str,
) -> Result<Identity, Error> {
    let secrets: Api<Secret> = Api::namespaced(client.clone(), &config.namespace);
    let failed = |error: kube::Error| Error::Secret(config.name.clone(), error.into());
    loop {
        let mut secret = secrets.get(&config.name).await.map_err(failed)?;
        let data = secret.data.get_or_insert_default();
        if let (Some(certificate), Some(key)) = (data.get(CERTIFICATE), data.get(KEY)) {
            return Ok(Identity { certificate: certificate.0.clone(), key: key.0.clone() });
        }
        let made = rcgen::generate_simple_self_signed([host.to_owned()])?;
        data.insert(CERTIFICATE.into(), ByteString(made.cert.pem().into()));
        data.insert(KEY.into(), ByteString(made.signing_key.serialize_pem().into()));
        match secrets.replace(&config.name, &PostParams::default(), &secret).await {
            // Whoever wrote first, the next read finds it.
            Err(kube::Error::Api(status)) if status.code == 409 => {}
            result => drop(result.map_err(failed)?),
        }
    }
}
