"""Coordinates in which straight-line distance is right anywhere on Earth. All float64."""

import re

import numpy as np

EQUATOR_RADIUS = 6_378_137.0  # WGS 84
ECCENTRICITY_SQUARED = 6.69437999014e-3


def earth_centred(geographic: np.ndarray) -> np.ndarray:
    """Latitude and longitude (n, 2) to ECEF metres (n, 3). Up to 10 km, a chord is the arc to a millimetre."""
    latitude, longitude = np.radians(geographic).T
    curvature_radius = EQUATOR_RADIUS / np.sqrt(1 - ECCENTRICITY_SQUARED * np.sin(latitude) ** 2)
    from_axis = curvature_radius * np.cos(latitude)
    z = curvature_radius * (1 - ECCENTRICITY_SQUARED) * np.sin(latitude)
    return np.column_stack([from_axis * np.cos(longitude), from_axis * np.sin(longitude), z])


def tangent_plane(geographic: np.ndarray) -> np.ndarray:
    """Latitude and longitude (n, 2) to metres east and north (n, 2) of the point nearest their middle."""
    points = earth_centred(geographic)
    middle = int(np.linalg.norm(points - np.median(points, axis=0), axis=1).argmin())
    latitude, longitude = np.radians(geographic[middle])
    east = [-np.sin(longitude), np.cos(longitude), 0]
    north = [-np.sin(latitude) * np.cos(longitude), -np.sin(latitude) * np.sin(longitude), np.cos(latitude)]
    return (points - points[middle]) @ np.array([east, north]).T


def local_metres(geographic: np.ndarray, band: float) -> np.ndarray:
    """Metres east and north (n, 2) that are true to 1% within each `band` metres of latitude, anywhere on Earth."""
    latitude, longitude = np.radians(geographic).T
    north = EQUATOR_RADIUS * latitude
    band_latitude = north // band * band / EQUATOR_RADIUS
    return np.column_stack([EQUATOR_RADIUS * longitude * np.cos(band_latitude), north])


def from_utm(east_north: np.ndarray, zones: np.ndarray) -> np.ndarray:
    """UTM eastings and northings (n, 2) to latitude and longitude. `zones` (n,) are negative south of the equator."""
    from pyproj import Proj

    geographic = np.empty_like(east_north)
    for zone in np.unique(zones):
        projection = Proj(proj="utm", zone=abs(zone), south=bool(zone < 0), ellps="WGS84")
        east, north = east_north[zones == zone].T
        longitude, latitude = projection(east, north, inverse=True)
        geographic[zones == zone] = np.column_stack([latitude, longitude])
    return geographic


def from_projection(xy: np.ndarray, projection: str) -> tuple[np.ndarray | None, float]:
    """Latitude and longitude (n, 2), or None for a system that is not a map of the Earth; and its unit in metres.

    `projection` is an EPSG code, a PROJ string, WKT, or `WGS84 UTM 32N`. Raises ValueError for any other.
    """
    from pyproj import CRS, Transformer
    from pyproj.exceptions import ProjError

    if utm := re.fullmatch(r"WGS84 UTM (\d+) ?([NS])", projection.upper()):
        first_code = 32600 if utm[2] == "N" else 32700
        projection = f"EPSG:{first_code + int(utm[1])}"
    try:
        system = CRS.from_user_input(projection)
        if not (system.is_geographic or system.is_projected):
            return None, system.axis_info[0].unit_conversion_factor
        longitude, latitude = Transformer.from_crs(system, "EPSG:4326", always_xy=True).transform(*xy.T.tolist())
    except ProjError as error:
        raise ValueError(projection) from error
    return np.column_stack([latitude, longitude]), 1


def on_the_ground(xy: np.ndarray) -> np.ndarray:
    """Positions (n, 2) as positions (n, 3) at height 0."""
    return np.column_stack([xy, np.zeros(len(xy))]).astype(np.float64)
