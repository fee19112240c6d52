//! Requests to the API server, on untyped objects, each under a deadline.

use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use http::{HeaderMap, Method, Request, Response, header};
use kube::client::Body;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::connect::safe_cause;
use super::limiter::ConcurrencyLimiter;
use super::resource::encode;
use super::write_guard::WriteGuard;
use super::{Access, ApiError, Discovery, Query, Resource};
use towpath_core::object::{Object, ObjectId};
use towpath_core::problem::root_cause;

pub const FIELD_MANAGER: &str = "towpath";

/// The timeout is longer than the 30 s that an admission webhook may take, so that the server's own verdict arrives.
pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(40);
const PAGE_SIZE: usize = 500;
/// A page takes tens of milliseconds to read, in which other tasks and the next request should not stand still.
const OBJECTS_BETWEEN_YIELDS: usize = 25;
const JSON: &str = "application/json";
const APPLY_PATCH: &str = "application/apply-patch+yaml";
const METADATA_ONLY: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";

pub struct Cluster {
    pub(super) client: kube::Client,
    pub access: Access,
    pub url: String,
    /// The UID of `kube-system`, which tells clusters apart whatever they are called.
    pub uid: String,
    pub(super) discovery: Arc<RwLock<Arc<Discovery>>>,
    pub(super) write_guard: WriteGuard,
    limiter: ConcurrencyLimiter,
}

type ApiResult<T> = Result<T, ApiError>;

impl Cluster {
    pub(super) fn new(client: kube::Client, access: Access, url: String) -> Self {
        Self {
            client,
            access,
            url,
            uid: String::new(),
            discovery: Arc::default(),
            write_guard: WriteGuard::default(),
            limiter: ConcurrencyLimiter::default(),
        }
    }

    /// Returns the same connection with a queue of its own, for requests that must not wait behind bulk work.
    pub fn with_own_queue(&self) -> Self {
        Self {
            write_guard: self.write_guard.clone(),
            ..Self::new(self.client.clone(), self.access.clone(), self.url.clone())
        }
    }

    /// Returns the namespace of the kubeconfig's context.
    pub fn default_namespace(&self) -> &str {
        self.client.default_namespace()
    }

    pub fn discovery(&self) -> Arc<Discovery> {
        self.discovery.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub(super) async fn open(
        &self,
        method: Method,
        path: &str,
        media: &str,
        body: Vec<u8>,
        user: Option<&str>,
    ) -> ApiResult<Response<Body>> {
        if method != Method::GET {
            self.check_lease_is_held().map_err(|problem| ApiError::unanswered(problem.message))?;
        }
        let media_header = if body.is_empty() { header::ACCEPT } else { header::CONTENT_TYPE };
        let mut request = Request::builder().method(method).uri(path).header(media_header, media);
        request = request.header(header::USER_AGENT, concat!("towpath/", env!("CARGO_PKG_VERSION")));
        if let Some(user) = user {
            request = request.header("impersonate-user", user);
        }
        let request = request.body(Body::from(body)).map_err(|error| ApiError::unanswered(error.to_string()))?;
        self.client.send(request).await.map_err(|error| self.no_answer(&safe_cause(&error)))
    }

    pub(super) fn no_answer(&self, cause: &str) -> ApiError {
        ApiError::unanswered(format!("{} does not answer ({cause})", self.url))
    }

    /// Sends a request and reads its response. While the server throttles it, it is sent again until the timeout.
    async fn send_with_retries(
        &self,
        method: Method,
        path: &str,
        media: &str,
        body: Option<&Value>,
        user: Option<&str>,
    ) -> ApiResult<Vec<u8>> {
        let mut permit = self.limiter.acquire().await;
        let body = body.map(to_bytes).unwrap_or_default();
        let deadline = Instant::now() + REQUEST_TIMEOUT;
        let attempts = async {
            loop {
                let (head, answer) = self.open(method.clone(), path, media, body.clone(), user).await?.into_parts();
                let answer = answer.collect_bytes().await.map_err(|error| self.no_answer(&root_cause(&error)))?;
                let code = head.status.as_u16();
                if let Some(delay) = throttling_delay(code, &head.headers) {
                    permit.record_throttling();
                    if Instant::now() + delay < deadline {
                        tokio::time::sleep(delay).await;
                        continue;
                    }
                } else {
                    permit.record_response();
                }
                return match code {
                    200..300 => Ok(answer.into()),
                    _ => Err(ApiError::of_status(code, &serde_json::from_slice(&answer).unwrap_or_default())),
                };
            }
        };
        tokio::time::timeout_at(deadline, attempts).await.map_err(|_| self.no_answer("timed out"))?
    }

    pub(super) async fn request(
        &self,
        method: Method,
        path: &str,
        media: &str,
        body: Option<&Value>,
    ) -> ApiResult<Value> {
        self.json(self.send_with_retries(method, path, media, body, None).await?)
    }

    fn json(&self, answer: Vec<u8>) -> ApiResult<Value> {
        serde_json::from_slice(&answer).map_err(|_| self.no_answer("not with JSON"))
    }

    async fn send_write(
        &self,
        method: Method,
        id: &ObjectId,
        path: &str,
        media: &str,
        body: &Value,
    ) -> ApiResult<Value> {
        let user = self.user_to_impersonate(id).await?;
        self.json(self.send_with_retries(method, path, media, Some(body), user.as_deref()).await?)
    }

    pub async fn get(&self, resource: &Resource, id: &ObjectId) -> ApiResult<Option<Value>> {
        self.check_tenant_may_read(id)?;
        match self.request(Method::GET, &resource.path(id), JSON, None).await {
            Err(error) if is_not_found(&error) => Ok(None),
            answer => answer.map(Some),
        }
    }

    /// Reads up to `max_bytes` of a container's log, from its start or from its `last_lines`.
    pub async fn log(
        &self,
        pod: &ObjectId,
        container: &str,
        max_bytes: usize,
        last_lines: Option<usize>,
    ) -> ApiResult<Vec<u8>> {
        let tail = last_lines.map(|lines| format!("&tailLines={lines}")).unwrap_or_default();
        let path =
            format!("{}/log?container={}&limitBytes={max_bytes}{tail}", Resource::pods().path(pod), encode(container));
        self.send_with_retries(Method::GET, &path, "*/*", None, None).await
    }

    /// Visits one object at a time, so that no list is ever in memory whole. It returns the version to watch from.
    pub async fn list_each(
        &self,
        resource: &Resource,
        query: &Query,
        mut visit: impl FnMut(Value),
    ) -> ApiResult<String> {
        #[derive(Deserialize)]
        struct Page<'a> {
            metadata: Value,
            #[serde(borrow)]
            items: Option<Vec<&'a RawValue>>,
        }
        let limit = query.only_first.unwrap_or(PAGE_SIZE);
        let media = if query.metadata_only { METADATA_ONLY } else { JSON };
        let fetch = |token: &str| {
            let path = format!("{}&limit={limit}&continue={}", resource.selection(query), encode(token));
            async move { self.send_with_retries(Method::GET, &path, media, None, None).await }
        };
        let mut answer = fetch("").await?;
        loop {
            let Page { metadata, items } =
                serde_json::from_slice(&answer).map_err(|_| self.no_answer("not with a list"))?;
            let visit_page = async {
                for items in items.unwrap_or_default().chunks(OBJECTS_BETWEEN_YIELDS) {
                    tokio::task::yield_now().await;
                    for item in items {
                        let mut object: Value =
                            serde_json::from_str(item.get()).map_err(|_| self.no_answer("not with objects"))?;
                        object.set("/apiVersion", resource.api_version.as_str().into());
                        object.set("/kind", resource.kind.as_str().into());
                        visit(object);
                    }
                }
                Ok(())
            };
            let token = metadata.text("/continue");
            if token.is_empty() || query.only_first.is_some() {
                return visit_page.await.map(|()| metadata.text("/resourceVersion").to_owned());
            }
            // The server makes the next page meanwhile.
            let (next, ()) = tokio::try_join!(fetch(token), visit_page)?;
            answer = next;
        }
    }

    pub async fn list(&self, resource: &Resource, query: &Query) -> ApiResult<Vec<Value>> {
        let mut objects = Vec::new();
        self.list_each(resource, query, |object| objects.push(object)).await?;
        Ok(objects)
    }

    async fn write(
        &self,
        method: Method,
        id: &ObjectId,
        path: String,
        media: &str,
        body: &Value,
        dry_run: bool,
    ) -> ApiResult<Value> {
        let force = if media == APPLY_PATCH { "&force=true" } else { "" };
        // Otherwise the server drops an unknown field without a word, from a manifest or from a record.
        let path = format!(
            "{path}?fieldManager={FIELD_MANAGER}&fieldValidation=Strict{force}{}",
            if dry_run { "&dryRun=All" } else { "" }
        );
        self.send_write(method, id, &path, media, body).await
    }

    pub async fn apply(&self, resource: &Resource, object: &Value, dry_run: bool) -> ApiResult<Value> {
        self.write(Method::PATCH, &object.id(), resource.path(&object.id()), APPLY_PATCH, object, dry_run).await
    }

    pub async fn create(&self, resource: &Resource, object: &Value, dry_run: bool) -> ApiResult<Value> {
        self.write(
            Method::POST,
            &object.id(),
            resource.collection(object.text("/metadata/namespace")),
            JSON,
            object,
            dry_run,
        )
        .await
    }

    pub async fn replace(&self, resource: &Resource, object: &Value, dry_run: bool) -> ApiResult<Value> {
        self.write(Method::PUT, &object.id(), resource.path(&object.id()), JSON, object, dry_run).await
    }

    /// Replaces an object's status. It fails if the object has changed since it was read.
    pub async fn set_status(&self, resource: &Resource, object: &Value, status: Value) -> ApiResult<Value> {
        let mut object = object.clone();
        object.set("/status", status);
        self.write(Method::PUT, &object.id(), format!("{}/status", resource.path(&object.id())), JSON, &object, false)
            .await
    }

    pub async fn merge(&self, resource: &Resource, id: &ObjectId, patch: &Value) -> ApiResult<Value> {
        self.write(Method::PATCH, id, resource.path(id), "application/merge-patch+json", patch, false).await
    }

    /// Deletes only the object with this UID. Returns whether it is still there, behind a finalizer or grace period.
    pub async fn delete(&self, resource: &Resource, id: &ObjectId, uid: &str) -> ApiResult<bool> {
        self.delete_with_propagation("Background", resource, id, uid).await
    }

    /// Like `delete`, but a Job stays until its Pods have gone, so that it never overlaps the Job that replaces it.
    pub async fn delete_with_pods(&self, resource: &Resource, id: &ObjectId, uid: &str) -> ApiResult<bool> {
        self.delete_with_propagation(if id.kind.is_job() { "Foreground" } else { "Background" }, resource, id, uid)
            .await
    }

    /// Like `delete`, but it fails if the object has changed since it was read.
    pub async fn delete_as_read(&self, resource: &Resource, object: &Value) -> ApiResult<bool> {
        let preconditions = json!({"uid": object.uid(), "resourceVersion": object.resource_version()});
        self.send_delete(resource, &object.id(), json!({"preconditions": preconditions})).await
    }

    async fn delete_with_propagation(
        &self,
        propagation: &str,
        resource: &Resource,
        id: &ObjectId,
        uid: &str,
    ) -> ApiResult<bool> {
        self.send_delete(resource, id, json!({"preconditions": {"uid": uid}, "propagationPolicy": propagation})).await
    }

    async fn send_delete(&self, resource: &Resource, id: &ObjectId, options: Value) -> ApiResult<bool> {
        match self.send_write(Method::DELETE, id, &resource.path(id), JSON, &options).await {
            Err(error) if is_not_found(&error) => Ok(false),
            answer => answer.map(|answer| answer.is_terminating()),
        }
    }
}

/// Returns how long a server that is too busy asks the client to wait. The server has not acted on such a request.
pub(super) fn throttling_delay(code: u16, headers: &HeaderMap) -> Option<Duration> {
    let seconds: Option<u64> = headers.get(header::RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
    let is_busy = code == 429 || (code == 503 && seconds.is_some());
    is_busy.then(|| Duration::from_secs(seconds.unwrap_or(1).clamp(1, 300)))
}

/// A 404 with no `Status` comes from a proxy, or from a path that is not served, and says nothing about the object.
fn is_not_found(error: &ApiError) -> bool {
    error.is(404) && error.reason == "NotFound" && !error.message.contains("could not find the requested resource")
}

/// The server reads an apply as YAML, where some characters that JSON allows raw are line breaks or errors.
fn to_bytes(body: &Value) -> Vec<u8> {
    let needs_escape =
        |c: char| matches!(c, '\u{7f}'..='\u{9f}' | '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}');
    let json = body.to_string();
    if !json.contains(needs_escape) {
        return json.into_bytes();
    }
    let escaped = json.chars().map(|c| if needs_escape(c) { format!("\\u{:04x}", c as u32) } else { c.to_string() });
    escaped.collect::<String>().into_bytes()
}
