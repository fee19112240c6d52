//! Sessions. A session is an encrypted cookie that holds the token that was used to sign in.
//!
//! It therefore survives a restart of the server, and ends when its token does.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use chrono::{TimeDelta, Utc};
use http::HeaderMap;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use serde::{Deserialize, Serialize};

use super::guard::header;
use towpath_core::digest::{Hasher, random_hex};
use towpath_core::problem::{Problem, Result};
use towpath_delivery::history::Time;

const COOKIE: &str = "towpath_session";
const LIFETIME: TimeDelta = TimeDelta::hours(12);

#[derive(Serialize, Deserialize)]
pub struct Session {
    /// Every form carries this value, which another site cannot know. It is also the session's id.
    pub csrf: String,
    pub token: String,
    pub user: String,
    pub expires: Time,
}

pub struct Sessions {
    key: LessSafeKey,
}

fn cannot_seal<E>(_: E) -> Problem {
    Problem::new("cannot seal a session").hint("please report this")
}

/// `Lax` lets a link from a chat or a pull request arrive signed in.
fn cookie(value: &str, lifetime: TimeDelta, headers: &HeaderMap) -> String {
    let is_secure = header(headers, "x-forwarded-proto") == Some("https")
        || header(headers, "origin").is_some_and(|origin| origin.starts_with("https:"));
    let secure = if is_secure { "; Secure" } else { "" };
    format!("{COOKIE}={value}; Path=/; Max-Age={}; HttpOnly; SameSite=Lax{secure}", lifetime.num_seconds())
}

/// Returns the values of the cookies with that name. It reads bytes, since another program's cookie need not be ASCII.
pub fn cookies<'a>(headers: &'a HeaderMap, name: &str) -> Vec<&'a str> {
    let pairs = headers.get_all("cookie").iter().flat_map(|line| line.as_bytes().split(|byte| *byte == b';'));
    pairs.filter_map(|pair| str::from_utf8(pair).ok()?.trim().strip_prefix(name)?.strip_prefix('=')).collect()
}

impl Sessions {
    pub fn new(secret: &str) -> Result<Self> {
        let key = Hasher::default().part(COOKIE).part(secret).finish();
        let key = UnboundKey::new(&CHACHA20_POLY1305, key.as_ref()).map_err(cannot_seal)?;
        Ok(Self { key: LessSafeKey::new(key) })
    }

    /// Returns the `Set-Cookie` for the request with these headers.
    pub fn begin(&self, token: &str, user: &str, headers: &HeaderMap) -> Result<String> {
        let token = token.to_owned();
        let user = user.to_owned();
        let session = Session { csrf: random_hex(16)?, token, user, expires: Utc::now() + LIFETIME };
        Ok(cookie(&self.seal(&session)?, LIFETIME, headers))
    }

    /// Returns the `Set-Cookie` that removes the session's cookie.
    pub fn removal(headers: &HeaderMap) -> String {
        cookie("", TimeDelta::zero(), headers)
    }

    /// Finds the request's session. The caller must still check whether that session has signed out.
    pub fn find(&self, headers: &HeaderMap) -> Option<Session> {
        cookies(headers, COOKIE)
            .into_iter()
            .filter_map(|sealed| self.open(sealed))
            .find(|session| session.expires > Utc::now())
    }

    fn seal(&self, session: &Session) -> Result<String> {
        let mut nonce = [0; NONCE_LEN];
        let mut body = serde_json::to_vec(session).map_err(cannot_seal)?;
        getrandom::fill(&mut nonce).map_err(cannot_seal)?;
        let sealed = self.key.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::empty(), &mut body);
        sealed.map_err(cannot_seal)?;
        Ok(URL_SAFE_NO_PAD.encode([&nonce[..], &body].concat()))
    }

    fn open(&self, sealed: &str) -> Option<Session> {
        let mut bytes = URL_SAFE_NO_PAD.decode(sealed).ok()?;
        let (nonce, body) = bytes.split_at_mut_checked(NONCE_LEN)?;
        let body = self.key.open_in_place(Nonce::try_assume_unique_for_key(nonce).ok()?, Aad::empty(), body).ok()?;
        serde_json::from_slice(body).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn carrying(sealed: &str) -> HeaderMap {
        let line = http::HeaderValue::from_bytes(format!("other=é; {COOKIE}={sealed}").as_bytes()).unwrap();
        HeaderMap::from_iter([(http::header::COOKIE, line)])
    }

    #[test]
    fn a_session_ends_with_its_time_or_its_secret() {
        let sessions = Sessions::new("secret").unwrap();
        let session = |expires| Session { csrf: "c".into(), token: "t".into(), user: "u".into(), expires };
        let sealed = sessions.seal(&session(Utc::now() + LIFETIME)).unwrap();
        assert!(Sessions::new("secret").unwrap().find(&carrying(&sealed)).is_some());
        assert!(Sessions::new("another").unwrap().find(&carrying(&sealed)).is_none());
        assert!(sessions.find(&carrying(&sealed[4..])).is_none());
        assert!(sessions.find(&carrying(&sessions.seal(&session(Utc::now())).unwrap())).is_none());
    }
}
