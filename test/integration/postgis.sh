#!/usr/bin/env bash
# PostGIS columns in sources and outputs.
# shellcheck source=test/integration/common.sh
source "$(dirname "$0")/common.sh"

located='SELECT z.name, s.spot FROM zone z JOIN stop s ON ST_Contains(z.area, s.spot)'
extents='SELECT name, count(*), ST_Extent(spot)::geometry AS extent FROM located GROUP BY name'

sql "CREATE EXTENSION pg_trickle; CREATE EXTENSION postgis;
     CREATE TABLE zone(name text PRIMARY KEY, area geometry(Polygon, 4326));
     CREATE TABLE stop(spot geometry(Point, 4326));
     CREATE INDEX ON zone USING gist (area); CREATE INDEX ON stop USING gist (spot);
     INSERT INTO zone VALUES ('south', ST_MakeEnvelope(0, 0, 50, 10, 4326)),
                             ('round', ST_Buffer(ST_Point(20, 20, 4326), 8, 500));
     INSERT INTO stop SELECT ST_Point(i, i, 4326) FROM generate_series(1, 30) i"
create located "$located"
create extents "$extents"

sql "UPDATE zone SET area = ST_Translate(area, 0, 3); DELETE FROM stop WHERE ST_X(spot) = 5;
     INSERT INTO stop VALUES (ST_Point(6, 6, 4326)), (NULL)"
expect_delta located "$located"
expect_delta extents "$extents"
echo "PostGIS: tables follow"
