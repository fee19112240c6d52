//! Works out which database a Postgres connection string names, in either of its two forms.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::str::Chars;

/// The parts of a connection that select a database. Passwords and options are not among them.
pub struct Database {
    pub host: String,
    pub port: String,
    pub name: String,
}

impl Database {
    /// Takes what the connection string leaves out from the environment, and then from Postgres's defaults.
    pub fn resolve(connection: &str, environment: &BTreeMap<String, String>) -> Self {
        let settings = match connection.trim().split_once("://") {
            Some(("postgres" | "postgresql", rest)) => parse_url(rest),
            _ => parse_keywords(connection),
        };
        let read = |keyword: &str, variable: &str| {
            [settings.get(keyword), environment.get(variable)].into_iter().flatten().find(|value| !value.is_empty())
        };
        Self {
            host: read("host", "PGHOST").map_or("localhost", String::as_str).trim_end_matches('/').to_lowercase(),
            port: read("port", "PGPORT").map_or("5432", String::as_str).to_owned(),
            // A connection that names no database opens the one that has the user's name.
            name: read("dbname", "PGDATABASE").or(read("user", "PGUSER")).cloned().unwrap_or_default(),
        }
    }
}

/// Parses `user:password@host:port/dbname?keyword=value`. The `url` crate refuses an empty host, which Postgres allows.
fn parse_url(text: &str) -> BTreeMap<String, String> {
    let (address, query) = text.split_once('?').unwrap_or((text, ""));
    let (authority, name) = address.split_once('/').unwrap_or((address, ""));
    let (login, server) = authority.rsplit_once('@').unwrap_or(("", authority));
    let user = login.split_once(':').map_or(login, |(user, _password)| user);
    let (host, port) = match server.rsplit_once(':') {
        Some((host, port)) if !server.ends_with(']') => (host, port),
        _ => (server, ""),
    };

    let mut settings = BTreeMap::new();
    for (keyword, value) in [("user", user), ("host", host.trim_matches(['[', ']'])), ("port", port), ("dbname", name)]
    {
        // Outside a query, these two characters stand for themselves.
        let pair = format!("{keyword}={}", value.replace('+', "%2B").replace('&', "%26"));
        settings.extend(url::form_urlencoded::parse(pair.as_bytes()).into_owned());
    }
    settings.extend(url::form_urlencoded::parse(query.as_bytes()).into_owned());
    settings
}

/// Parses `keyword=value keyword='quoted value'`.
fn parse_keywords(text: &str) -> BTreeMap<String, String> {
    let mut settings = BTreeMap::new();
    let mut rest = text.chars().peekable();
    while rest.peek().is_some() {
        let keyword: String = rest.by_ref().take_while(|character| *character != '=').collect();
        settings.insert(keyword.trim().to_owned(), take_value(&mut rest));
    }
    settings
}

fn take_value(rest: &mut Peekable<Chars<'_>>) -> String {
    while rest.next_if(|character| character.is_whitespace()).is_some() {}
    let is_quoted = rest.next_if_eq(&'\'').is_some();
    let mut value = String::new();
    while let Some(character) = rest.next() {
        match character {
            '\\' => value.extend(rest.next()),
            '\'' if is_quoted => break,
            _ if character.is_whitespace() && !is_quoted => break,
            _ => value.push(character),
        }
    }
    value
}
