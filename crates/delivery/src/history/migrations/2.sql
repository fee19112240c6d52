-- `number` is the time of its creation in microseconds. Only a request to cancel writes `cancelled_by`.
CREATE TABLE workflows (
  project TEXT NOT NULL,
  id TEXT NOT NULL,
  number BIGINT NOT NULL,
  stage TEXT NOT NULL,
  service TEXT NOT NULL,
  run TEXT NOT NULL,
  finished BIGINT,
  cancelled_by TEXT,
  body TEXT NOT NULL,
  PRIMARY KEY (project, id)
);
CREATE INDEX workflows_by_number ON workflows (project, number);
CREATE INDEX workflows_by_service ON workflows (project, service, number);
CREATE INDEX workflows_by_run ON workflows (project, run, number);
CREATE INDEX workflows_by_end ON workflows (project, finished);
