//! Copies all tables out of a database and into one, in a form that is the same for SQLite and Postgres.

use std::collections::BTreeSet;

use futures::{FutureExt, TryStreamExt};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sqlx::any::AnyRow;
use sqlx::{AnyConnection, AssertSqlSafe, Connection, Executor, Row};

use super::connect::MIGRATIONS;
use super::{Database, tokens};
use towpath_core::problem::{Problem, Result};

/// This keeps well below both databases' limits on the parameters of one statement.
const ROWS_PER_INSERT: usize = 200;

/// One line of a dump. The schema comes first, and then each table, followed by its rows.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Piece {
    Schema(usize),
    Table(Table),
    Row(Vec<Value>),
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Table {
    name: String,
    columns: Vec<String>,
}

#[derive(Default)]
pub struct Dump {
    schema: usize,
    tables: Vec<(Table, Vec<Vec<Value>>)>,
}

#[derive(Clone, Copy)]
pub struct Restoring {
    /// Whether the database's current history may be dropped.
    pub replaces: bool,
    /// Whether no server has run since the dump, so that what was open in it still is.
    pub resumes: bool,
    /// Whether the dump's tokens work at once. Otherwise each waits for an admin, since it may have been revoked.
    pub keeps_tokens: bool,
}

impl Dump {
    /// Adds the next piece. Returns `None` for a row that does not fit the last table.
    pub fn add(&mut self, piece: Piece) -> Option<()> {
        match piece {
            Piece::Schema(schema) => self.schema = schema,
            Piece::Table(table) => self.tables.push((table, Vec::new())),
            Piece::Row(row) => {
                let (table, rows) = self.tables.last_mut()?;
                if table.columns.len() != row.len() {
                    return None;
                }
                rows.push(row);
            }
        }
        Some(())
    }

    pub fn rows(&self) -> usize {
        self.tables.iter().map(|(_, rows)| rows.len()).sum()
    }

    pub fn projects(&self) -> BTreeSet<String> {
        let mut projects = BTreeSet::new();
        for (table, rows) in &self.tables {
            if let Some(column) = table.columns.iter().position(|column| column == "project") {
                projects.extend(rows.iter().filter_map(|row| row.get(column)?.as_str()));
            }
        }
        projects.remove("");
        projects.into_iter().map(str::to_owned).collect()
    }
}

/// Finds the tables of a schema version by running its migrations in memory. This way no list has to be maintained,
/// and the tables of other programs are never touched.
async fn tables_of(schema: usize) -> sqlx::Result<Vec<Table>> {
    let mut scratch = AnyConnection::connect("sqlite::memory:").await?;
    for migration in MIGRATIONS.into_iter().take(schema) {
        scratch.execute(sqlx::raw_sql(migration)).await?;
    }
    let sql = "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c
               WHERE t.type = 'table' ORDER BY t.rowid, c.cid";
    let mut tables: Vec<Table> = Vec::new();
    for row in scratch.fetch_all(sql).await? {
        let name = row.try_get(0)?;
        let column = row.try_get(1)?;
        match tables.last_mut().filter(|table| table.name == name) {
            Some(table) => table.columns.push(column),
            None => tables.push(Table { name, columns: vec![column] }),
        }
    }
    Ok(tables)
}

impl Table {
    fn column_list(&self) -> String {
        self.columns.iter().map(|column| format!("\"{column}\"")).collect::<Vec<_>>().join(", ")
    }

    async fn insert(&self, rows: &[Vec<Value>], connection: &mut AnyConnection) -> sqlx::Result<()> {
        // Postgres wants a type for a bound NULL, and none for a written one.
        let mut places = (1..).map(|place| format!("${place}"));
        let mut place =
            |cell: &Value| if cell.is_null() { "NULL".to_owned() } else { places.next().unwrap_or_default() };
        let tuples: Vec<String> =
            rows.iter().map(|row| format!("({})", row.iter().map(&mut place).collect::<Vec<_>>().join(", "))).collect();
        let sql = format!("INSERT INTO \"{}\" ({}) VALUES {}", self.name, self.column_list(), tuples.join(", "));
        let mut query = sqlx::query(AssertSqlSafe(sql)).persistent(false);
        for cell in rows.iter().flatten().filter(|cell| !cell.is_null()) {
            query = match (cell.as_i64(), cell.as_f64()) {
                (Some(whole), _) => query.bind(whole),
                (_, Some(real)) => query.bind(real),
                _ => query.bind(cell.as_str().unwrap_or_default()),
            };
        }
        query.execute(connection).await.map(drop)
    }
}

fn cells(row: &AnyRow) -> sqlx::Result<Vec<Value>> {
    let cell = |place| {
        let text = row.try_get::<Option<String>, _>(place).map(Value::from);
        text.or_else(|_| row.try_get::<i64, _>(place).map(Value::from))
            .or_else(|_| row.try_get::<f64, _>(place).map(Value::from))
    };
    (0..row.len()).map(cell).collect()
}

impl Database {
    /// Returns the schema version, which is 0 for a database that Towpath has never used.
    async fn schema(&self, connection: &mut AnyConnection) -> Result<usize> {
        self.attempt(self.version(connection)).await
    }

    /// Passes a consistent snapshot to `each`, while a server may go on writing. Returns the number of rows.
    pub async fn export(&self, mut each: impl FnMut(Piece)) -> Result<usize> {
        let mut transaction = self.attempt(self.begin()).await?;
        if !self.is_sqlite {
            self.attempt(transaction.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")).await?;
        }
        let schema = self.schema(&mut transaction).await?;
        let mut count = 0;
        self.check_schema(schema)?;
        if schema == 0 {
            return Err(Problem::new(format!("the database {} holds no history", self.name))
                .hint("name the one that the server uses"));
        }
        each(Piece::Schema(schema));
        for table in self.attempt(tables_of(schema)).await? {
            let sql = format!("SELECT {} FROM \"{}\"", table.column_list(), table.name);
            each(Piece::Table(table));
            let mut rows = sqlx::query(AssertSqlSafe(sql)).fetch(&mut *transaction);
            while let Some(row) = self.attempt(async { rows.try_next().await?.as_ref().map(cells).transpose() }).await?
            {
                each(Piece::Row(row));
                count += 1;
            }
        }
        Ok(count)
    }

    /// Fails if `import` would refuse the dump.
    pub async fn check_import(&self, dump: &Dump, how: Restoring) -> Result<()> {
        self.tables_to_drop(dump, how, &mut *self.attempt(self.pool.acquire()).await?).await.map(drop)
    }

    async fn tables_to_drop(&self, dump: &Dump, how: Restoring, connection: &mut AnyConnection) -> Result<Vec<Table>> {
        // Matching the dump's tables to these is also what makes their names safe to put in SQL.
        let expected = self.attempt(tables_of(dump.schema)).await?;
        if dump.schema > MIGRATIONS.len() || !dump.tables.iter().map(|(table, _)| table).eq(&expected) {
            return Err(Problem::new(format!("this release does not know the backup's schema {}", dump.schema))
                .hint("restore it with the Towpath that wrote it, or a later one"));
        }
        let found = self.schema(connection).await?;
        if found > MIGRATIONS.len() {
            return Err(Problem::new(format!("the database {} is of a later release", self.name))
                .hint("restore into an empty database, or an empty data folder"));
        }
        let tables = self.attempt(tables_of(found)).await?;
        if how.replaces {
            return Ok(tables);
        }
        for table in &tables {
            let any = sqlx::query(AssertSqlSafe(format!("SELECT 1 FROM \"{}\" LIMIT 1", table.name)));
            if self.attempt(any.fetch_optional(&mut *connection)).await?.is_some() {
                return Err(Problem::new(format!("the database {} has a history, which may be newer", self.name))
                    .hint("keep it with `--only cluster`, or drop it with --replace-history"));
            }
        }
        Ok(tables)
    }

    /// Restores a dump in one transaction. The rows go into the schema that they came from, which is then migrated.
    ///
    /// Returns the number of tokens that it disabled.
    pub async fn import(&self, dump: &Dump, how: Restoring) -> Result<usize> {
        let mut transaction = self.attempt(self.begin()).await?;
        let tables = self.tables_to_drop(dump, how, &mut transaction).await?;
        for name in tables.iter().rev().map(|table| table.name.as_str()).chain(["towpath_migrations"]) {
            self.attempt(transaction.execute(AssertSqlSafe(format!("DROP TABLE IF EXISTS \"{name}\"")))).await?;
        }
        self.attempt(self.migrate(&mut transaction, dump.schema)).await?;
        for (table, rows) in &dump.tables {
            for rows in rows.chunks(ROWS_PER_INSERT) {
                self.attempt(table.insert(rows, &mut transaction)).await?;
            }
        }
        self.attempt(self.migrate(&mut transaction, MIGRATIONS.len())).await?;
        if !how.resumes {
            // A history that has not begun takes every tag as old, and ends its open runs.
            let sql = "DELETE FROM facts WHERE kind = 'begun';
                       UPDATE workflows SET cancelled_by = 'a restore' WHERE finished IS NULL AND cancelled_by IS NULL";
            self.attempt(transaction.execute(sqlx::raw_sql(sql))).await?;
        }
        let disabled = if how.keeps_tokens { 0 } else { self.attempt(tokens::disable_all(&mut transaction)).await? };
        self.attempt(transaction.commit()).await?;
        Ok(disabled)
    }

    /// Closes the connections, which leaves SQLite's file whole, with no log beside it.
    pub async fn close(&self) {
        let _ = self.attempt(self.pool.close().map(Ok)).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// SQLite stands in for Postgres here. It rejects the statement that sets the limit, which shows that it was sent.
    #[tokio::test]
    async fn a_restore_into_postgres_begins_by_limiting_its_idle_time() {
        let folder = tempfile::tempdir().unwrap();
        let mut database = Database::as_it_is_in(folder.path()).unwrap();
        database.is_sqlite = false;
        let how = Restoring { replaces: true, resumes: true, keeps_tokens: true };
        let problem = database.import(&Dump::default(), how).await.unwrap_err().to_string();
        assert!(problem.contains(r#"near "SET""#), "{problem}");
    }
}
