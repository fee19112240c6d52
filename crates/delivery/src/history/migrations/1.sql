-- Times are milliseconds since 1970. A body is the whole record as JSON; the other columns only find it.

CREATE TABLE runs (
  project TEXT NOT NULL,
  number BIGINT NOT NULL,
  id TEXT NOT NULL,
  context TEXT NOT NULL,
  stage TEXT NOT NULL,
  service TEXT NOT NULL,
  version TEXT NOT NULL,
  finished BIGINT,
  body TEXT NOT NULL,
  PRIMARY KEY (project, number)
);
CREATE INDEX runs_by_id ON runs (project, id);
CREATE INDEX runs_by_context ON runs (project, context, number);
CREATE INDEX runs_by_service ON runs (project, service, number);
CREATE INDEX runs_by_stage ON runs (project, stage, number);
CREATE INDEX runs_by_end ON runs (project, finished);

CREATE TABLE events (
  project TEXT NOT NULL,
  number BIGINT NOT NULL,
  happened BIGINT NOT NULL,
  body TEXT NOT NULL,
  PRIMARY KEY (project, number)
);

CREATE TABLE evaluations (
  project TEXT NOT NULL,
  task TEXT NOT NULL,
  stage TEXT NOT NULL,
  service TEXT NOT NULL,
  happened BIGINT NOT NULL,
  result TEXT NOT NULL,
  body TEXT NOT NULL,
  PRIMARY KEY (project, task)
);
CREATE INDEX evaluations_by_lane ON evaluations (project, stage, service, happened);

-- What retention never removes: lanes, tags, and the executors that have asked for tasks.
CREATE TABLE facts (
  project TEXT NOT NULL,
  kind TEXT NOT NULL,
  name TEXT NOT NULL,
  body TEXT NOT NULL,
  PRIMARY KEY (project, kind, name)
);
