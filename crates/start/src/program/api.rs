//! Requests to the Kubernetes API, as the Pod's service account.

use std::error::Error;
use std::io::{ErrorKind, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::Result;

const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const DEADLINE: Duration = Duration::from_secs(5);
const LONGEST_ANSWER: usize = 32 << 20;

pub struct Api {
    host: String,
    port: u16,
    tls: Arc<ClientConfig>,
}

impl Api {
    pub fn new() -> Result<Self> {
        let find = || -> Result<Self, Box<dyn Error>> {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(CertificateDer::pem_file_iter(format!("{ACCOUNT}/ca.crt"))?.flatten());
            #[allow(deprecated, reason = "the library uses this provider, and it is the smallest")]
            let provider = rustls::crypto::ring::default_provider();
            let tls = ClientConfig::builder_with_provider(provider.into())
                .with_safe_default_protocol_versions()?
                .with_root_certificates(roots)
                .with_no_client_auth();
            let (host, port) = (std::env::var("KUBERNETES_SERVICE_HOST")?, std::env::var("KUBERNETES_SERVICE_PORT")?);
            Ok(Self { host, port: port.parse()?, tls: tls.into() })
        };
        find().map_err(|error| format!("cannot find the Kubernetes API: {error}; mount the service account's token"))
    }

    /// `None` if it does not exist.
    pub fn get<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>> {
        match self.exchange("GET", path, "") {
            Ok((404, _)) => Ok(None),
            answer => serde_json::from_slice(&accepted(answer)?).map_err(|_| "the API's answer is not JSON".to_owned()),
        }
    }

    pub fn merge(&self, path: &str, patch: &Value) -> Result<()> {
        accepted(self.exchange("PATCH", path, &patch.to_string())).map(drop)
    }

    /// In HTTP/1.0, where an answer is never chunked and ends with the connection.
    fn exchange(&self, method: &str, path: &str, body: &str) -> Answer {
        let deadline = Instant::now() + DEADLINE;
        // The kubelet replaces the token before it expires.
        let token = std::fs::read_to_string(format!("{ACCOUNT}/token"))?;
        let address = (&*self.host, self.port).to_socket_addrs()?.next().ok_or("its name has no address")?;
        let socket = TcpStream::connect_timeout(&address, DEADLINE)?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(DEADLINE))?;
        socket.set_write_timeout(Some(DEADLINE))?;
        let connection = ClientConnection::new(self.tls.clone(), ServerName::try_from(self.host.clone())?)?;
        let mut stream = StreamOwned::new(connection, socket);
        let request = format!(
            "{method} {path} HTTP/1.0\r\nHost: {address}\r\nUser-Agent: towpath-start\r\nAuthorization: Bearer {}\r\n\
             Content-Type: application/merge-patch+json\r\nContent-Length: {}\r\n\r\n{body}",
            token.trim(),
            body.len()
        );
        stream.write_all(request.as_bytes())?;

        let (mut answer, mut chunk) = (Vec::new(), [0; 8192]);
        loop {
            match stream.read(&mut chunk) {
                Ok(0) => break,
                Ok(_) if answer.len() > LONGEST_ANSWER => Err("it sends too much")?,
                Ok(_) if Instant::now() > deadline => Err("it takes too long")?,
                Ok(length) => answer.extend_from_slice(&chunk[..length]),
                // A body that was cut short fails as JSON.
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => break,
                Err(error) => Err(error)?,
            }
        }
        let head = answer.windows(4).position(|bytes| bytes == b"\r\n\r\n").ok_or("it closed the connection")?;
        let code = String::from_utf8_lossy(&answer[..head]).split(' ').nth(1).unwrap_or("").parse()?;
        answer.drain(..head + 4);
        Ok((code, answer))
    }
}

type Answer = Result<(u16, Vec<u8>), Box<dyn Error>>;

fn accepted(answer: Answer) -> Result<Vec<u8>> {
    match answer.map_err(|error| format!("the Kubernetes API does not answer: {error}"))? {
        (200..300, body) => Ok(body),
        (code, body) => {
            let status: Value = serde_json::from_slice(&body).unwrap_or_default();
            Err(format!("the Kubernetes API answers {code}: {}", status["message"].as_str().unwrap_or("no reason")))
        }
    }
}
