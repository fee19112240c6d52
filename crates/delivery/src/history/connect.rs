//! Opens SQLite or Postgres, and brings its tables up to this release.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use sqlx::any::{AnyArguments, AnyPoolOptions};
use sqlx::query::Query;
use sqlx::{Any, AnyConnection, AnyPool, Executor, Row, Transaction};
use tokio::sync::OnceCell;

use towpath_core::problem::{Problem, Result};
use towpath_core::redact;

const QUERY_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a server's start waits for the database. Reconciling needs no history.
const STARTUP_TIMEOUT: Duration = Duration::from_secs(3);
/// A frozen server would keep its transaction's locks for ever. Postgres must end it before the server's Lease lapses,
/// which takes 15 s.
const LIMIT_IDLE_TIME: &str = "SET LOCAL idle_in_transaction_session_timeout = '10s'";

/// Each version of the schema has one migration, in SQL that both databases read. A released one never changes.
pub(super) const MIGRATIONS: [&str; 2] = [include_str!("migrations/1.sql"), include_str!("migrations/2.sql")];

#[derive(Clone)]
pub struct Database {
    pub(super) pool: AnyPool,
    /// The path or URL for messages, without any password.
    pub(super) name: String,
    pub(super) is_sqlite: bool,
    /// The cell is filled once the tables are those of this release. A database that is never migrated has no cell.
    migrated: Option<Arc<OnceCell<()>>>,
}

impl Database {
    /// The name of SQLite's file in the data folder.
    pub const FILE: &str = "history.db";

    pub async fn in_folder(folder: &Path) -> Result<Self> {
        Self::as_it_is_in(folder)?.migrating().await
    }

    pub async fn at(url: &str) -> Result<Self> {
        Self::as_it_is_at(url)?.migrating().await
    }

    /// Opens SQLite without migrating it, since a server of an earlier release may be using it.
    pub fn as_it_is_in(folder: &Path) -> Result<Self> {
        let path = folder.join(Self::FILE);
        let path = std::path::absolute(&path).unwrap_or(path);
        let url = url::Url::from_file_path(&path).map_err(|()| {
            Problem::new("the data folder has no usable path")
                .about(folder.display())
                .hint("give --data-dir an absolute path")
        })?;
        Self::open(&format!("sqlite://{}?mode=rwc", url.path()), path.display().to_string())
    }

    pub fn as_it_is_at(url: &str) -> Result<Self> {
        if !url.starts_with("postgres://") && !url.starts_with("postgresql://") {
            return Err(Problem::new("the database URL is not one of Postgres")
                .hint("write postgres://USER:PASSWORD@HOST/NAME, or leave it out for SQLite in the data folder"));
        }
        Self::open(url, redact::url(url).split('?').next().unwrap_or("").to_owned())
    }

    fn open(url: &str, name: String) -> Result<Self> {
        sqlx::any::install_default_drivers();
        let is_sqlite = url.starts_with("sqlite:");
        let options = AnyPoolOptions::new()
            .max_connections(if is_sqlite { 4 } else { 16 })
            .acquire_timeout(Duration::from_secs(10));
        let options = options.after_connect(move |connection, _| {
            Box::pin(async move {
                if is_sqlite {
                    connection.execute("PRAGMA journal_mode = WAL").await?;
                }
                Ok(())
            })
        });
        let pool = options.connect_lazy(url).map_err(|_| {
            Problem::new(format!("cannot read the database URL {name}"))
                .hint("percent-encode any symbol in its password")
        })?;
        Ok(Self { pool, name, is_sqlite, migrated: None })
    }

    /// A database that cannot be used now is migrated at its first use. Only one of a later release is an error.
    async fn migrating(mut self) -> Result<Self> {
        self.migrated = Some(Arc::default());
        match tokio::time::timeout(STARTUP_TIMEOUT, self.ensure_migrated()).await {
            Ok(Ok(())) => {}
            Ok(Err(problem)) if !problem.is_transient => return Err(problem),
            Ok(Err(problem)) => tracing::warn!("starting without the history: {problem}"),
            Err(_) => tracing::warn!("starting without the history: the database {} is not ready", self.name),
        }
        Ok(self)
    }

    async fn ensure_migrated(&self) -> Result<()> {
        let Some(migrated) = &self.migrated else { return Ok(()) };
        let migrate = async || self.check_schema(self.migrate_if_behind().await.map_err(|error| self.failure(error))?);
        migrated.get_or_try_init(migrate).await.copied()
    }

    /// Returns the schema version from before. It writes nothing to a database that is up to date, which may be full.
    async fn migrate_if_behind(&self) -> sqlx::Result<usize> {
        let found = self.version(&mut *self.pool.acquire().await?).await?;
        if found >= MIGRATIONS.len() {
            return Ok(found);
        }
        let mut transaction = self.begin().await?;
        let found = self.migrate(&mut transaction, MIGRATIONS.len()).await?;
        transaction.commit().await?;
        Ok(found)
    }

    /// Returns the version of the schema, which is 0 for a database that Towpath has never used.
    pub(super) async fn version(&self, connection: &mut AnyConnection) -> sqlx::Result<usize> {
        let find = if self.is_sqlite {
            "SELECT COUNT(*) FROM sqlite_master WHERE name = 'towpath_migrations'"
        } else {
            "SELECT COUNT(to_regclass('towpath_migrations'))"
        };
        if connection.fetch_one(find).await?.try_get::<i64, _>(0)? == 0 {
            return Ok(0);
        }
        let found: i64 = connection.fetch_one("SELECT COUNT(*) FROM towpath_migrations").await?.try_get(0)?;
        Ok(found as usize)
    }

    /// Begins a transaction that Postgres ends if this process falls silent. Every transaction must begin here.
    pub(super) async fn begin(&self) -> sqlx::Result<Transaction<'static, Any>> {
        let mut transaction = self.pool.begin().await?;
        if !self.is_sqlite {
            transaction.execute(LIMIT_IDLE_TIME).await?;
        }
        Ok(transaction)
    }

    pub(super) fn check_schema(&self, found: usize) -> Result<()> {
        let known = MIGRATIONS.len();
        if found <= known {
            return Ok(());
        }
        Err(Problem::new(format!("the database {} has schema {found}, and this release knows {known}", self.name))
            .hint("run the newer Towpath that wrote it, or restore a backup"))
    }

    /// Applies the migrations up to the version `last`, and returns the version from before.
    pub(super) async fn migrate(&self, transaction: &mut AnyConnection, last: usize) -> sqlx::Result<usize> {
        if !self.is_sqlite {
            // Servers that start together take turns.
            transaction.execute("SELECT CAST(pg_advisory_xact_lock(8697284) AS TEXT)").await?;
        }
        transaction.execute("CREATE TABLE IF NOT EXISTS towpath_migrations (version BIGINT PRIMARY KEY)").await?;
        let found: i64 = transaction.fetch_one("SELECT COUNT(*) FROM towpath_migrations").await?.try_get(0)?;
        for (version, migration) in (1_i64..).zip(MIGRATIONS).take(last).filter(|(version, _)| *version > found) {
            transaction.execute(sqlx::raw_sql(migration)).await?;
            sqlx::query("INSERT INTO towpath_migrations VALUES ($1)").bind(version).execute(&mut *transaction).await?;
        }
        Ok(found as usize)
    }

    /// Runs one statement, and returns the number of rows that it changed.
    pub(super) async fn execute(&self, query: Query<'_, Any, AnyArguments>) -> Result<u64> {
        Ok(self.attempt(query.execute(&self.pool)).await?.rows_affected())
    }

    /// Migrates the tables if that is still to be done, and then runs `work`, all within a deadline.
    pub(super) async fn attempt<T>(&self, work: impl Future<Output = sqlx::Result<T>>) -> Result<T> {
        let both = async {
            // The migration's future is large, and would be a part of every query's.
            Box::pin(self.ensure_migrated()).await?;
            work.await.map_err(|error| self.failure(error))
        };
        tokio::time::timeout(QUERY_TIMEOUT, both).await.unwrap_or_else(|_| Err(self.failure(sqlx::Error::PoolTimedOut)))
    }

    fn failure(&self, error: sqlx::Error) -> Problem {
        let cause = match error {
            sqlx::Error::PoolTimedOut => "it does not answer".to_owned(),
            error => error.to_string(),
        };
        let problem = Problem::new(format!("cannot use the database {}: {cause}", self.name));
        problem.hint("check that it is up, has room, and that this user may write to it").transient()
    }
}
