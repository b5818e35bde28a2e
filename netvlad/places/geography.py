"""Coordinates in which straight-line distance is right anywhere on Earth. All float64."""

import re

import numpy as np

EQUATOR_RADIUS = 6_378_137.0  # WGS 84
ECCENTRICITY_SQUARED = 6.69437999014e-3


def earth_centred(geographic: np.ndarray) -> np.ndarray:
    """Latitude and longitude (n, 2) to metres (n, 3). Up to 10 km, a chord is the arc to a millimetre."""
    latitude, longitude = np.radians(geographic).T
    normal = EQUATOR_RADIUS / np.sqrt(1 - ECCENTRICITY_SQUARED * np.sin(latitude) ** 2)
    ring, height = normal * np.cos(latitude), normal * (1 - ECCENTRICITY_SQUARED) * np.sin(latitude)
    return np.column_stack([ring * np.cos(longitude), ring * np.sin(longitude), height])


def tangent_plane(geographic: np.ndarray) -> np.ndarray:
    """Metres east and north (n, 2) of the middle point."""
    points = earth_centred(geographic)
    middle = int(np.linalg.norm(points - np.median(points, axis=0), axis=1).argmin())
    latitude, longitude = np.radians(geographic[middle])
    east = [-np.sin(longitude), np.cos(longitude), 0]
    north = [-np.sin(latitude) * np.cos(longitude), -np.sin(latitude) * np.sin(longitude), np.cos(latitude)]
    return (points - points[middle]) @ np.array([east, north]).T


def from_utm(east_north: np.ndarray, zones: np.ndarray) -> np.ndarray:
    """Latitude and longitude (n, 2). Zone numbers are negative south of the equator."""
    from pyproj import Proj

    geographic = np.empty_like(east_north)
    for zone in np.unique(zones):
        projection = Proj(proj="utm", zone=abs(zone), south=bool(zone < 0), ellps="WGS84")
        east, north = east_north[zones == zone].T
        geographic[zones == zone] = np.column_stack(projection(east, north, inverse=True)[::-1])
    return geographic


def from_projection(xy: np.ndarray, projection: str) -> tuple[np.ndarray | None, float]:
    """Latitude and longitude (n, 2), or None for a system that is not a map of the Earth; and its unit in metres.

    `projection` is an EPSG code, a PROJ string, WKT, or `WGS84 UTM 32N`. Raises ValueError for any other.
    """
    from pyproj import CRS, Transformer
    from pyproj.exceptions import ProjError

    if utm := re.fullmatch(r"WGS84 UTM (\d+) ?([NS])", projection.upper()):
        projection = f"EPSG:{(32600 if utm[2] == 'N' else 32700) + int(utm[1])}"
    try:
        system = CRS.from_user_input(projection)
        if not (system.is_geographic or system.is_projected):
            return None, system.axis_info[0].unit_conversion_factor
        longitude, latitude = Transformer.from_crs(system, "EPSG:4326", always_xy=True).transform(*xy.T.tolist())
    except ProjError as error:
        raise ValueError(projection) from error
    return np.column_stack([latitude, longitude]), 1


def on_the_ground(xy: np.ndarray) -> np.ndarray:
    """(n, 2) to (n, 3), at height 0."""
    return np.column_stack([xy, np.zeros(len(xy))]).astype(np.float64)
