//! Sends requests to the Kubernetes API as the Pod's service account.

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

const SERVICE_ACCOUNT_FOLDER: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_RESPONSE_BYTES: usize = 32 << 20;

pub struct Api {
    host: String,
    port: u16,
    tls: Arc<ClientConfig>,
}

impl Api {
    pub fn new() -> Result<Self> {
        let find = || -> Result<Self, Box<dyn Error>> {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(
                CertificateDer::pem_file_iter(format!("{SERVICE_ACCOUNT_FOLDER}/ca.crt"))?.flatten(),
            );
            #[allow(deprecated, reason = "the library uses this provider, and it is the smallest")]
            let provider = rustls::crypto::ring::default_provider();
            let tls = ClientConfig::builder_with_provider(provider.into())
                .with_safe_default_protocol_versions()?
                .with_root_certificates(roots)
                .with_no_client_auth();
            let host = std::env::var("KUBERNETES_SERVICE_HOST")?;
            let port = std::env::var("KUBERNETES_SERVICE_PORT")?;
            Ok(Self { host, port: port.parse()?, tls: tls.into() })
        };
        find().map_err(|error| format!("cannot find the Kubernetes API: {error}; mount the service account's token"))
    }

    /// Reads an object or a list, and returns `None` if it does not exist.
    pub fn get<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>> {
        match self.send("GET", path, "") {
            Ok((404, _)) => Ok(None),
            response => serde_json::from_slice(&body_of_success(response)?)
                .map_err(|_| "the API's answer is not JSON".to_owned()),
        }
    }

    pub fn merge(&self, path: &str, patch: &Value) -> Result<()> {
        body_of_success(self.send("PATCH", path, &patch.to_string())).map(drop)
    }

    /// Sends one request. It uses HTTP/1.0, in which a response is never chunked and ends with the connection.
    fn send(&self, method: &str, path: &str, body: &str) -> Response {
        let deadline = Instant::now() + REQUEST_TIMEOUT;
        // The kubelet replaces the token before it expires.
        let token = std::fs::read_to_string(format!("{SERVICE_ACCOUNT_FOLDER}/token"))?;
        let address = (&*self.host, self.port).to_socket_addrs()?.next().ok_or("its name has no address")?;
        let socket = TcpStream::connect_timeout(&address, REQUEST_TIMEOUT)?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(REQUEST_TIMEOUT))?;
        socket.set_write_timeout(Some(REQUEST_TIMEOUT))?;
        let connection = ClientConnection::new(self.tls.clone(), ServerName::try_from(self.host.clone())?)?;
        let mut stream = StreamOwned::new(connection, socket);
        let request = format!(
            "{method} {path} HTTP/1.0\r\nHost: {address}\r\nUser-Agent: towpath-start\r\nAuthorization: Bearer {}\r\n\
             Content-Type: application/merge-patch+json\r\nContent-Length: {}\r\n\r\n{body}",
            token.trim(),
            body.len()
        );
        stream.write_all(request.as_bytes())?;

        let mut response = Vec::new();
        let mut chunk = [0; 8192];
        loop {
            match stream.read(&mut chunk) {
                Ok(0) => break,
                Ok(_) if response.len() > MAX_RESPONSE_BYTES => Err("it sends too much")?,
                Ok(_) if Instant::now() > deadline => Err("it takes too long")?,
                Ok(length) => response.extend_from_slice(&chunk[..length]),
                // A body that was cut short fails as JSON.
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => break,
                Err(error) => Err(error)?,
            }
        }
        let head = response.windows(4).position(|bytes| bytes == b"\r\n\r\n").ok_or("it closed the connection")?;
        let code = String::from_utf8_lossy(&response[..head]).split(' ').nth(1).unwrap_or("").parse()?;
        response.drain(..head + 4);
        Ok((code, response))
    }
}

/// The status code and the body of a response.
type Response = Result<(u16, Vec<u8>), Box<dyn Error>>;

fn body_of_success(response: Response) -> Result<Vec<u8>> {
    match response.map_err(|error| format!("the Kubernetes API does not answer: {error}"))? {
        (200..300, body) => Ok(body),
        (code, body) => {
            let status: Value = serde_json::from_slice(&body).unwrap_or_default();
            Err(format!("the Kubernetes API answers {code}: {}", status["message"].as_str().unwrap_or("no reason")))
        }
    }
}
