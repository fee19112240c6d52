//! Signs a person in at an OpenID Connect provider, by the code flow with PKCE.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use chrono::Utc;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use url::Url;

use super::identity::Person;
use towpath_core::digest::{Digest, random_hex};
use towpath_core::object::Object;
use towpath_core::problem::{Problem, Result, root_cause};
use towpath_io::outbound;

const TIMEOUT: Duration = Duration::from_secs(15);
const MAX_RESPONSE_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq)]
pub struct Provider {
    pub issuer: String,
    pub client_id: String,
    pub client_secret: Option<String>,
    pub scopes: Vec<String>,
    pub groups_claim: String,
    pub redirect: String,
}

/// The state of a sign-in, which the browser keeps in a cookie until it returns from the provider.
#[derive(Serialize, Deserialize)]
pub struct Pending {
    pub state: String,
    verifier: String,
    pub destination: Destination,
}

#[derive(Serialize, Deserialize)]
pub enum Destination {
    Page(String),
    CommandLine { port: u16, challenge: String },
}

pub fn challenge_of(verifier: &str) -> String {
    URL_SAFE_NO_PAD.encode(Digest::of(verifier))
}

/// ID tokens are trusted because they come straight from the provider, so its URL must use TLS or be on loopback.
pub fn is_trustworthy(url: &str) -> bool {
    let is_local = |url: &Url| matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]"));
    Url::parse(url).is_ok_and(|url| url.scheme() == "https" || (url.scheme() == "http" && is_local(&url)))
}

fn failure(cause: impl std::fmt::Display) -> Problem {
    Problem::new(format!("cannot sign in at the provider: {cause}"))
        .hint("try again, and have the operator check `oidc` if it lasts")
}

async fn ask(request: reqwest::RequestBuilder) -> Result<Value> {
    let unanswered = |error: reqwest::Error| failure(root_cause(&error.without_url())).transient();
    let response = request.header("accept", "application/json").timeout(TIMEOUT).send().await.map_err(unanswered)?;
    let status = response.status();
    let body = outbound::body(response, MAX_RESPONSE_BYTES).await.map_err(unanswered)?.unwrap_or_default();
    let body: Value = serde_json::from_slice(&body).unwrap_or_default();
    if status.is_success() {
        Ok(body)
    } else {
        Err(failure(format!("it answers {status} {:.100}", body.text("/error"))))
    }
}

impl Provider {
    async fn discover(&self, http: &reqwest::Client) -> Result<Value> {
        let found =
            ask(http.get(format!("{}/.well-known/openid-configuration", self.issuer.trim_end_matches('/')))).await?;
        let is_sound = found["issuer"] == *self.issuer && is_trustworthy(found.text("/token_endpoint"));
        if !is_sound {
            return Err(failure("it names another issuer, or no token endpoint with TLS"));
        }
        Ok(found)
    }

    /// Starts a sign-in. Returns the URL to send the browser to, and the state that `finish` needs.
    pub async fn begin(&self, http: &reqwest::Client, destination: Destination) -> Result<(Url, Pending)> {
        let mut url = Url::parse(self.discover(http).await?.text("/authorization_endpoint")).map_err(failure)?;
        let pending = Pending { state: random_hex(16)?, verifier: random_hex(32)?, destination };
        url.query_pairs_mut().extend_pairs([
            ("response_type", "code"),
            ("client_id", &self.client_id),
            ("redirect_uri", &self.redirect),
            ("scope", &self.scopes.join(" ")),
            ("state", &pending.state),
            ("nonce", &challenge_of(&pending.state)),
            ("code_challenge", &challenge_of(&pending.verifier)),
            ("code_challenge_method", "S256"),
        ]);
        Ok((url, pending))
    }

    pub async fn finish(&self, http: &reqwest::Client, pending: &Pending, code: &str) -> Result<Person> {
        let endpoints = self.discover(http).await?;
        let mut form = vec![
            ("grant_type", "authorization_code"),
            ("code", code),
            ("redirect_uri", &self.redirect),
            ("code_verifier", &pending.verifier),
        ];
        let mut request =
            http.post(endpoints.text("/token_endpoint")).header("content-type", "application/x-www-form-urlencoded");
        let encoded = |text: &str| url::form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>();
        match &self.client_secret {
            Some(secret) => request = request.basic_auth(encoded(&self.client_id), Some(encoded(secret))),
            None => form.push(("client_id", &self.client_id)),
        }
        let tokens = ask(request.body(serde_urlencoded::to_string(form).map_err(failure)?)).await?;
        let payload = tokens.text("/id_token").split('.').nth(1).and_then(|part| URL_SAFE_NO_PAD.decode(part).ok());
        let mut claims: Value = serde_json::from_slice(&payload.unwrap_or_default()).unwrap_or_default();
        self.check(&claims, pending)?;
        // Many providers leave all but the subject out of the token.
        if (claims[&self.groups_claim].is_null() || claims["email"].is_null())
            && is_trustworthy(endpoints.text("/userinfo_endpoint"))
        {
            let more =
                ask(http.get(endpoints.text("/userinfo_endpoint")).bearer_auth(tokens.text("/access_token"))).await?;
            if more["sub"] == claims["sub"] {
                for (name, value) in more.entries("") {
                    claims[name] = value.clone();
                }
            }
        }
        let text =
            |value: &Value| Some(value.as_str()?.chars().filter(|c| !c.is_control()).take(200).collect::<String>());
        let groups = &claims[&self.groups_claim];
        Ok(Person {
            subject: text(&claims["sub"]).unwrap_or_default(),
            email: if claims["email_verified"] == true { text(&claims["email"]) } else { None },
            names: ["email", "preferred_username", "name"].iter().filter_map(|name| text(&claims[name])).collect(),
            groups: groups.items("").iter().chain([groups]).filter_map(text).collect(),
        })
    }

    fn check(&self, claims: &Value, pending: &Pending) -> Result<()> {
        let is_for_us =
            claims.items("/aud").iter().chain([&claims["aud"]]).any(|audience| *audience == *self.client_id);
        let is_fresh = claims["exp"].as_f64().is_some_and(|end| end > Utc::now().timestamp() as f64)
            && claims["nonce"] == *challenge_of(&pending.state);
        let is_valid = claims["iss"] == *self.issuer && is_for_us && is_fresh && !claims.text("/sub").is_empty();
        if is_valid { Ok(()) } else { Err(failure("its ID token is not for this sign-in")) }
    }
}
