"""Writers of STEP and 3MF, with a chosen unit."""

import zipfile

import numpy as np

_STEP_UNITS = {
    "mm": "(LENGTH_UNIT() NAMED_UNIT(*) SI_UNIT(.MILLI.,.METRE.))",
    "cm": "(LENGTH_UNIT() NAMED_UNIT(*) SI_UNIT(.CENTI.,.METRE.))",
    "m": "(LENGTH_UNIT() NAMED_UNIT(*) SI_UNIT($,.METRE.))",
    "inch": "(CONVERSION_BASED_UNIT('INCH',#2) LENGTH_UNIT() NAMED_UNIT(#3))",
}


def write_step(path, vertices, faces, unit):
    """Write a faceted solid. `vertices` are in `unit`."""
    entities = [_STEP_UNITS["mm"], "LENGTH_MEASURE_WITH_UNIT(LENGTH_MEASURE(25.4),#1)"]
    entities.append("DIMENSIONAL_EXPONENTS(1.,0.,0.,0.,0.,0.,0.)")

    def add_entity(text):
        entities.append(text)
        return f"#{len(entities)}"

    def add_vector(kind, values):
        return add_entity(f"{kind}('',({','.join(f'{value:.9E}' for value in values)}))")

    def add_face(face):
        first, second, third = np.asarray(vertices, float)[face]
        directions = np.cross(second - first, third - first), second - first
        axes = ",".join(add_vector("DIRECTION", direction / np.linalg.norm(direction)) for direction in directions)
        placement = add_entity(f"AXIS2_PLACEMENT_3D('',{points[face[0]]},{axes})")
        loop = add_entity(f"POLY_LOOP('',({','.join(points[index] for index in face)}))")
        bound, plane = add_entity(f"FACE_OUTER_BOUND('',{loop},.T.)"), add_entity(f"PLANE('',{placement})")
        return add_entity(f"FACE_SURFACE('',({bound}),{plane},.T.)")

    points = [add_vector("CARTESIAN_POINT", vertex) for vertex in vertices]
    shell = add_entity(f"CLOSED_SHELL('',({','.join(map(add_face, faces))}))")
    solid = add_entity(f"FACETED_BREP('',{shell})")
    units = add_entity(_STEP_UNITS[unit]), add_entity("(NAMED_UNIT(*) PLANE_ANGLE_UNIT() SI_UNIT($,.RADIAN.))")
    context = add_entity(
        f"(GEOMETRIC_REPRESENTATION_CONTEXT(3) GLOBAL_UNIT_ASSIGNED_CONTEXT(({','.join(units)})) "
        "REPRESENTATION_CONTEXT('',''))"
    )
    shape = add_entity(f"FACETED_BREP_SHAPE_REPRESENTATION('',({solid}),{context})")
    application = add_entity("APPLICATION_CONTEXT('design')")
    product_context = add_entity(f"PRODUCT_CONTEXT('',{application},'mechanical')")
    product = add_entity(f"PRODUCT('part','part','',({product_context}))")
    formation = add_entity(f"PRODUCT_DEFINITION_FORMATION('','',{product})")
    definition_context = add_entity(f"PRODUCT_DEFINITION_CONTEXT('part definition',{application},'design')")
    definition = add_entity(f"PRODUCT_DEFINITION('design','',{formation},{definition_context})")
    definition_shape = add_entity(f"PRODUCT_DEFINITION_SHAPE('','',{definition})")
    add_entity(f"SHAPE_DEFINITION_REPRESENTATION({definition_shape},{shape})")
    header = "FILE_DESCRIPTION((''),'2;1');\nFILE_NAME('','',(''),(''),'','','');\nFILE_SCHEMA(('AUTOMOTIVE_DESIGN'));"
    data = "\n".join(f"#{index}={text};" for index, text in enumerate(entities, start=1))
    path.write_text(f"ISO-10303-21;\nHEADER;\n{header}\nENDSEC;\nDATA;\n{data}\nENDSEC;\nEND-ISO-10303-21;\n")
    return path


def write_3mf(path, vertices, faces, unit):
    """`vertices` are in `unit`. With None, the file states no unit, which means millimeters."""
    points = "".join(f'<vertex x="{x}" y="{y}" z="{z}"/>' for x, y, z in vertices)
    triangles = "".join(f'<triangle v1="{a}" v2="{b}" v3="{c}"/>' for a, b, c in faces)
    attributes = 'xmlns="http://schemas.microsoft.com/3dmanufacturing/core/2015/02"' + f' unit="{unit}"' * bool(unit)
    mesh = f"<mesh><vertices>{points}</vertices><triangles>{triangles}</triangles></mesh>"
    body = f'<resources><object id="1">{mesh}</object></resources><build><item objectid="1"/></build>'
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("3D/3dmodel.model", f"<model {attributes}>{body}</model>")
    return path
